"""What a result was made from, and whether that has changed. A function's worker imports this too."""
