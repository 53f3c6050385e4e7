"""Where batches come from: sampling from the policy, episodes, and scoring them. Private."""
