"""`rlhf serve`: the Tinker API, for several clients on one base model."""
