"""`PanopticEvaluator` takes what transformers' processors make of a model's output."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from gpucoco import InvalidAnnotation, PanopticEvaluator, Segments

IS_THING = {0: False, 1: True, 2: True}


def processed(labels, fused):
    """Query n finds column n of the image. The label 3 is the background."""
    masks = (20 * torch.eye(len(labels)) - 10)[None, :, None].expand(-1, -1, 2, -1)
    outputs = SimpleNamespace(class_queries_logits=20 * torch.eye(4)[labels][None], masks_queries_logits=masks)
    processor = transformers.Mask2FormerImageProcessor()
    return processor.post_process_panoptic_segmentation(outputs, label_ids_to_fuse=fused, target_sizes=[(2, 4)])


def outcomes(predictions, ids):
    evaluator = PanopticEvaluator(IS_THING)
    evaluator.update(predictions, Segments([torch.tensor([ids] * 2)], encoding="detectron2"))
    return [evaluator.snapshot().classes[name].tolist() for name in ("tp", "fp", "fn")]


def test_fused_stuff_and_an_empty_result():
    assert outcomes(processed([1, 2, 0, 0], {0}), [1000, 2000, 0, 0]) == [[1, 1, 1], [0, 0, 0], [0, 0, 0]]
    assert outcomes(processed([3, 3, 3, 3], {0}), [1000, 2000, 0, 0]) == [[0, 0, 0], [0, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("last", [1, 2])
def test_a_reused_id_is_refused_with_a_remedy_that_works(last):
    labels, truth = [0, 1, 0, last], [0, 1000, 0, 1000 * last + 1]
    with pytest.raises(InvalidAnnotation, match="transformers reuses ids"):
        outcomes(processed(labels, {0}), truth)
    found = outcomes(Segments.from_outputs(processed(labels, set()), fuse_stuff=True), truth)
    assert found == [[1, labels.count(1), labels.count(2)], [0, 0, 0], [0, 0, 0]]
