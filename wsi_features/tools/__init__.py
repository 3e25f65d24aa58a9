"""Commands that look after a whole folder, with all that has been made in it."""
