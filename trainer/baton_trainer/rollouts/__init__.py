"""Turns prompts into groups of scored responses. The entry point is `source.py`."""
