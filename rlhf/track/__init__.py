"""What a run reports: files, wandb and the terminal. Private."""
