"""One HTML page that shows what happened in a run, and needs nothing else."""
