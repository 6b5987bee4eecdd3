"""The data model, and the readers that fill it."""
