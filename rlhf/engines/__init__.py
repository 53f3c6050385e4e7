"""The generation engines, each of which loads and verifies its own weights. Private."""
