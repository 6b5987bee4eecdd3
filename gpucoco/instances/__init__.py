"""The task of scoring instances: boxes, masks and keypoints, each matched with one annotation."""
