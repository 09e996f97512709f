"""The job table, which makes an executor of any backend."""
