"""A command's placeholders, and how a shell would read them."""
