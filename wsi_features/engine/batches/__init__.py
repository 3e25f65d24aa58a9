"""The batch pipeline, which embeds the items of the units that the loop hands it."""
