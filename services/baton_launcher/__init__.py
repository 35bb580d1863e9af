"""The `baton` command. It places the other services, and is the only part that imports them."""
