"""The two targets that need no GPU."""
