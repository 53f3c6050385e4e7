"""What the three batch jobs share: a served model, chunks of rows, where they run, and their output. Private."""
