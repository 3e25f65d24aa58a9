"""An output folder rewritten for other tools."""
