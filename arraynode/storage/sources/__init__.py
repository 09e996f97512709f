"""What the results under a prefix were made from, and which of them a new request may keep."""
