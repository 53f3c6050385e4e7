"""The batch jobs: generate, score and evaluate."""
