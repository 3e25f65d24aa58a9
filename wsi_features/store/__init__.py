"""What is kept on disk: recipes, unfinished parts and feature files."""
