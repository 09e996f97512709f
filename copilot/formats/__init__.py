"""What is stored: types, values, the item table, records, and where each lies under a prefix."""
