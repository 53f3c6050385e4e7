"""Reward functions and reward models. Private."""
