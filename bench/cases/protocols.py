"""The other protocols, from arrays to their figures. Ultralytics' peer is its own matching and AP, on the CPU."""

import contextlib
import functools

import numpy as np

import gpucoco
from bench.cases.boxes import on_device
from bench.harness import Case
from bench.workloads import workload
from gpucoco import synthetic
from tests import ultralytics_oracle


def as_validator_batches(work):
    """Each image's predictions, best first, and its labels without crowds: tensors that are made outside the timing."""
    import torch

    def by_image(image_id, category_id, bbox, score):
        order = np.lexsort((-score, image_id))
        boxes = np.hstack([bbox[:, :2], bbox[:, :2] + bbox[:, 2:]])
        columns = {"cls": category_id, "bboxes": boxes, "conf": score}
        ends = np.searchsorted(image_id[order], sorted(image["id"] for image in work.truth["images"]), side="right")
        parts = {name: np.split(column[order].astype(np.float32), ends[:-1]) for name, column in columns.items()}
        return [{name: torch.from_numpy(parts[name][image]) for name in parts} for image in range(len(ends))]

    fields = "image_id", "category_id", "bbox"
    annotations = [annotation for annotation in work.truth["annotations"] if not annotation["iscrowd"]]
    labels = (np.array([annotation[name] for annotation in annotations]) for name in fields)
    found = by_image(*(work.results[name] for name in (*fields, "score")))
    return list(zip(found, by_image(*labels, np.zeros(len(annotations))), strict=True))


def evaluate(protocol, name, setting):
    work = workload(name, setting.seed)
    dataset = gpucoco.Dataset.load(work.truth)
    detections = synthetic.as_detections(on_device(work.results, setting))
    params = gpucoco.Params(protocol=protocol)
    case = Case(ours=lambda: gpucoco.evaluate(dataset, detections, params).stats, peers={})
    if protocol == "ultralytics" and setting.peers:
        with contextlib.suppress(ImportError):
            ultralytics_oracle.package()
            images = as_validator_batches(work)
            case.peers["ultralytics"] = lambda: ultralytics_oracle.score(images)[0]
            case.target = 20 if name == "rfdetr" else 2
            # It takes IoUs in float32, and leaves equal scores in no particular order.
            case.agree = functools.partial(np.allclose, rtol=0, atol=1e-5)
    return case


CASES = {
    f"{protocol}/{name}": functools.partial(evaluate, protocol, name)
    for protocol in ("ultralytics", "voc", "voc07")
    for name in ("small", "rfdetr")
}
