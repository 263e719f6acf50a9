"""Rewrites a checkpoint in another format, one tensor at a time."""
