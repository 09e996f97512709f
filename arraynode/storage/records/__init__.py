"""What attempts leave under a prefix: their records and logs, in files or in a journal."""
