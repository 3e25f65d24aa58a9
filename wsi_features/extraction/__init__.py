"""From a list of slides to the units that the engine tiles and embeds."""
