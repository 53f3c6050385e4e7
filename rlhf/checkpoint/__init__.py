"""Checkpoints: saving, loading, deciding whether a run may resume, and migrating older formats."""
