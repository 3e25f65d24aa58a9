"""From a job to the units that the engine embeds."""
