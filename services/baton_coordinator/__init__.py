"""Tracks the fleet's members and coordinates weight updates. No weights or tokens pass through it."""
