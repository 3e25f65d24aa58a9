"""A slide's files: their names, their companions, and their copies."""
