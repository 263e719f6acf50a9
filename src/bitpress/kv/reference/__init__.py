"""The KV family in plain PyTorch, which is its CPU back end."""
