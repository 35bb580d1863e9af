"""Sends a weight snapshot to the replicas and commits it.

Start reading at `publisher`, then `pipeline`.
"""
