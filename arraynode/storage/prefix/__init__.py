"""A prefix as a whole: whose it is, what is cleared from it, and the status that its map ended with."""
