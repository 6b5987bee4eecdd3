"""Explanations of a score, computed on the device from the stored matches."""
