"""The stages from a batch to curves. Each is a few launches on a backend, and none keeps state."""
