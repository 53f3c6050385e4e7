"""A training run: `Trainer` builds the parts, runs the loop, checkpoints and resumes. Private."""
