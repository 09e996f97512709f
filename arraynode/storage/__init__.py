"""A map's prefix: its owner, the item table, records and logs, results, the cache, publishing."""
