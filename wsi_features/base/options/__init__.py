"""The options, in groups, so that each part of the package is handed only its own. They are light to import."""
