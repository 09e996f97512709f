"""A map's results: read, followed, gathered and published."""
