"""A cache per item. `lookup` runs while a map is pending, and `keeper` stores what succeeds after that."""
