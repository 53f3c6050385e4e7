"""From files to tokenized prompts. Private."""
