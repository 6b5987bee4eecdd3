"""The mask codec: dense arrays, RLEs and polygons to one form on a device, and back."""
