"""The data model: datasets, batches and ids."""
