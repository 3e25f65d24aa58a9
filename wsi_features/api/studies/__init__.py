"""Bringing a whole study up to date from its file, and saying beforehand what that would do."""
