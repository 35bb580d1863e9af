"""From prompts to scored groups. Start reading at `source`."""
