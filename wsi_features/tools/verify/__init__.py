"""Reading every stored value, to know that a folder is right."""
