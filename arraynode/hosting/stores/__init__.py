"""Where maps are saved: in memory, in a host's SQLite file, or in a run folder's."""
