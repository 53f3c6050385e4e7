"""A training run: `Trainer`, building the run, its loop and its step."""
