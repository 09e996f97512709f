"""The schema of a map's document, and a document as a spec."""
