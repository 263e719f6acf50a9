"""The Triton code of the KV family."""
