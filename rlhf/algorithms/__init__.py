"""The training methods: one file for each, with its maths beside it."""
