"""Semantic and panoptic segmentation: the tasks that are scored from the pixels of each pair of labels."""
