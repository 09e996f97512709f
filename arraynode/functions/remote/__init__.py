"""Makes a function's calls on an executor, through an open map of a function task over parcels of calls."""
