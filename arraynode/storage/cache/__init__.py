"""A cache per item. `lookup` runs while a map is pending, and `writer` stores what succeeds after that."""
