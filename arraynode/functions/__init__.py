"""`arraynode.map`: a map of a Python function, in reused worker processes."""
