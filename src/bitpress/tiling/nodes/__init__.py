"""What each kind of node reads, needs and does."""
