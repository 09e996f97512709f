"""Maps that read other maps, and streams that a stored spec cannot hold."""
