"""From files to tokenized prompts."""
