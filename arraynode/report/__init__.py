"""A map in words, as CSV and as an HTML page."""
