"""The training loop. Private."""
