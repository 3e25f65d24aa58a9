"""Reading a folder of features, ours or another tool's."""
