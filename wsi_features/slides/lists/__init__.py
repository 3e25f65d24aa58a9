"""From a slide list to the files that it means."""
