"""The loop that makes rounds, and the runner that drives a run folder with it."""
