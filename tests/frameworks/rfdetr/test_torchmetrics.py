"""The metric's own tests, on the older torchmetrics that RF-DETR pins."""

from tests.test_metric import *  # noqa: F403
