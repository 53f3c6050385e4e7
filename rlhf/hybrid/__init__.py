"""The switch between training and generation, and the checks on it. Private."""
