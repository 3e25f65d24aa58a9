"""Folders of features that other tools made. None of their files is ever changed."""
