"""The loop that runs maps, the handle on one map, and the stores that keep them."""
