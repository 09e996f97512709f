"""Items that come while a map runs, from a stream or from an upstream map."""
