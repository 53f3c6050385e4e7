"""Reading data: from files to tokenized prompts and examples."""
