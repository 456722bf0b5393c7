"""Real providers on loopback, and what tests need to write to them through veda."""
