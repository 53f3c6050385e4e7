"""The schema of a run, and reading it from YAML and key=value."""
