"""Which encoders there are, and finding their weights."""
