"""The generation engines. Private."""
