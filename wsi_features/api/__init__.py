"""The commands as Python functions. The command line calls the same ones."""
