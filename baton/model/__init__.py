"""A model as Baton reads it: its config, tokenizer and weights, its prompts, and its chat format."""
