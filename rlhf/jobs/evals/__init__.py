"""Measuring a model on rows, and finding the checkpoints to measure. Private."""
