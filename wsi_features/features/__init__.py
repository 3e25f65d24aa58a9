"""Looking at a cohort: before a run, and at its outputs after one."""
