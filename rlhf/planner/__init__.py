"""The memory planner, which works from models' configs alone."""
