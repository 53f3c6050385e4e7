"""Small helpers that know nothing of RL."""
