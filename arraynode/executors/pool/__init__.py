"""Hands a map's items to workers, and takes back what has not started."""
