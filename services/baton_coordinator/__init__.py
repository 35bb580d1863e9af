"""Membership and the update protocol. Moves no weights, no tokens."""
