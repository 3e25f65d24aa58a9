"""Starting and supervising workers: on this machine, on SLURM and on Ray."""
