"""Looking a cohort over: before a run, and while it goes on."""
