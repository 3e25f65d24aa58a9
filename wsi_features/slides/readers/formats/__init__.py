"""A reader for each kind of slide."""
