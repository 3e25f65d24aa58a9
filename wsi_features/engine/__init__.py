"""The worker's loop, which claims and runs units of work of any kind, and the events that it reports."""
