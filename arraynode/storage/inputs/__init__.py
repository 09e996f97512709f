"""A listed map's items and local files, put under its prefix before anything runs."""
