"""The `rlhf` command: its arguments, launching on torchrun and Ray, `check` and `plan`."""
