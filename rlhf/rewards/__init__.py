"""Rewards: built-in graders, users' functions, reward models and reward servers."""
