"""From features to a cross-validated result. It reads output folders, and never a slide."""
