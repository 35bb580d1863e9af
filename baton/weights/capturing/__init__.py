"""Copies a trainer's weights into a snapshot in host memory."""
