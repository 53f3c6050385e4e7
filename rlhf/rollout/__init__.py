"""The rollout workers, which sample groups from the policy and have them scored."""
