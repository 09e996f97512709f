"""SQLite files on any disk, and their errors in plain words."""
