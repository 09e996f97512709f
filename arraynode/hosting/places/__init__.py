"""What a user's name for a map leads to: a run folder, a resource or a prefix."""
