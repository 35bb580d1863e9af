"""The built-in `code` reward. Start reading at `scoring`."""
