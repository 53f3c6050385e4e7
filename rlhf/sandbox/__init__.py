"""Running users' code under one supervisor, with time limits. It guards against hangs, and not against attacks."""
