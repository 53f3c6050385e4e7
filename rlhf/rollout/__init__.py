"""From prompts to scored groups. Private."""
