"""Users' files, globs and lists, as rows."""
