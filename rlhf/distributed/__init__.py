"""Ranks, collectives and offloading, and stopping all ranks together."""
