"""Pieces that every family of operations shares."""
