"""The other protocols, from arrays to their figures. Ultralytics' peer is its own matching and AP, on the CPU."""

import functools

import numpy as np

import gpucoco
from bench.agreement import Agreement, summed
from bench.cases.boxes import on_device
from bench.harness import Case, Check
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


def our_job(protocol, work, setting):
    dataset = gpucoco.Dataset.load(work.truth)
    detections = synthetic.as_detections(on_device(work.results, setting))
    params = gpucoco.Params(protocol=protocol)
    return lambda: gpucoco.evaluate(dataset, detections, params).stats


def ultralytics(name, setting):
    work = workload(name, setting.seed)
    jobs = {}
    if setting.peers:
        ultralytics_oracle.package()
        images = as_validator_batches(work)
        jobs["ultralytics"] = lambda: ultralytics_oracle.score(images)[0]
    why = "It takes IoUs in float32, and leaves equal scores in no particular order."
    agreement = Agreement("Ultralytics' five figures", 1e-5, why=why)
    return Case(our_job("ultralytics", work, setting), jobs, agreement)


def voc(protocol, name, setting):
    """The tests' reference is written to be plain, so a ratio to it would mean nothing. It only checks the figure."""
    work = workload(name, setting.seed)
    ours = our_job(protocol, work, setting)

    def reference():
        from tests.test_voc import reference

        return np.mean(list(reference(work.truth, synthetic.as_records(work.results), protocol).values()))

    checks = [Check("the reference", ours, reference, summed("AP50, beside the tests' plain reference"))]
    notes = {"no peer": "has this protocol"}
    return Case(ours, {}, notes=lambda seconds: notes, checks=checks if name == "small" and setting.peers else [])


SIZES = ("small", "rfdetr")
CASES = {
    **{f"ultralytics/{name}": functools.partial(ultralytics, name) for name in SIZES},
    **{f"{rules}/{name}": functools.partial(voc, rules, name) for rules in ("voc", "voc07") for name in SIZES},
}
