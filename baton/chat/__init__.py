"""A model's chat format, as its template shows it: reasoning, tool calls and the ends of turns."""
