"""Checkpoints on disk. Reading an index needs neither torch nor a compiler."""
