"""The training pass: packed tokens through DeepSpeed. Private."""
