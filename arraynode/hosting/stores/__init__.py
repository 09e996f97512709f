"""Where maps are saved: in memory, in a host's SQLite file, in PostgreSQL, or in a run folder."""
