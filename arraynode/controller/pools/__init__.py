"""A slot pool is a capacity that several maps share."""
