"""What a run reports: its folder, wandb, the terminal and the report."""
