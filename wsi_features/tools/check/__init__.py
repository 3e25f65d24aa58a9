"""What a run would meet, and how long it would take."""
