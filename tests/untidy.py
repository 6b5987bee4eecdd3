"""Untidy inputs, each a change to a clean scene, with the right outcome: figures, or words of the refusal."""

import copy
import functools
import json
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from tests.scenes import scene

ABSENT = object()


def _rle(polygons, height=240, width=320):
    rle = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    return {**rle, "counts": rle["counts"].decode()}


def _diamond(record):
    x, y, w, h = record["bbox"]
    return [[x + w / 2, y, x + w, y + h / 2, x + w / 2, y + h, x, y + h / 2]]


def _joints(record):
    x, y, w, h = record["bbox"]
    return [number for n in range(17) for number in (x + w * n / 16, y + h * (n * 5 % 17) / 16, 2)]


@functools.cache
def clean(geometry):
    """Objects have every geometry, and results only the one named. Images are 1 to 9, and categories 1 to 5."""
    truth, results = scene(14, "distinct")
    numbers = {name: sorted(entry["id"] for entry in truth[name]) for name in ("images", "categories")}
    truth["info"] = {}
    truth["images"] = [{"id": n, "file_name": f"frame_{n}.png", "width": 320, "height": 240} for n in range(1, 10)]
    truth["categories"] = [{"id": n, "name": f"class {n}"} for n in range(1, 6)]
    for record in truth["annotations"] + results:
        record["image_id"] = numbers["images"].index(record["image_id"]) + 1
        record["category_id"] = numbers["categories"].index(record["category_id"]) + 1
    for record in truth["annotations"]:
        record |= {"area": math.prod(record["bbox"][2:]), "segmentation": _diamond(record)}
        record |= {"keypoints": _joints(record), "num_keypoints": 17}
    truth["annotations"][2] |= {"keypoints": [0] * 51, "num_keypoints": 0}
    for record in results if geometry != "bbox" else ():
        record |= {"segmentation": _rle(_diamond(record))} if geometry == "segm" else {"keypoints": _joints(record)}
        record["box"] = record.pop("bbox")  # under a name that no reader knows
    return truth, results


class Files:
    """A scene being changed. Each method returns it, for the next."""

    def __init__(self, geometry):
        self.truth, self.results = copy.deepcopy(clean(geometry))
        self.spell = self.spell_results = lambda text: text.encode()

    def records(self, name):
        return self.results if name == "results" else self.truth[name]

    def set(self, lists, field, value, rows=slice(None)):
        """`value` may be ABSENT, or a function of the old value."""
        for name in lists.split():
            for record in self.records(name)[rows]:
                record[field] = value(record.get(field)) if callable(value) else value
                if record[field] is ABSENT:
                    del record[field]
        return self

    def derive(self, name, field, value):
        for record in self.records(name):
            record[field] = value(record)
        return self

    def number(self, ids):
        for record, id in zip(self.truth["annotations"], ids, strict=False):
            record["id"] = id
        return self

    def images(self, rename):
        return self.set("images", "id", rename).set("annotations results", "image_id", rename)

    def categories(self, rename):
        return self.set("categories", "id", rename).set("annotations results", "category_id", rename)

    def lists(self, **changes):
        for name, change in changes.items():
            self.truth[name] = change(self.truth[name]) if callable(change) else change
        self.truth = {name: value for name, value in self.truth.items() if value is not ABSENT}
        return self

    def give(self, results):
        self.results = results(self) if callable(results) else results
        return self

    def wrap(self, images=lambda image: image, categories=lambda category: category):
        lists = {"images": map(images, self.truth["images"]), "categories": map(categories, self.truth["categories"])}
        return self.give({name: list(values) for name, values in lists.items()} | {"annotations": self.results})

    def swap(self):
        self.truth, self.results = self.results, self.truth
        return self

    def saved(self, spell=None, results=None):
        self.spell, self.spell_results = spell or self.spell, results or spell
        return self

    def contents(self):
        truth, results = (json.dumps(value, ensure_ascii=False) for value in (self.truth, self.results))
        return self.spell(truth), self.spell_results(results)


class Case(NamedTuple):
    change: Callable[[Files], Files]
    refusal: str | None = None  # a pattern; without one the figures are pycocotools' for `same_as`
    same_as: Callable[[Files], Files] = lambda files: files
    iou_type: str = "bbox"
    results: str | None = None  # their geometry, if not the one that is scored
    max_dets: tuple[int, ...] | None = None
    warning: str | None = None


def as_reference(change, **options):
    """A change that pycocotools reads rightly."""
    return Case(change, same_as=change, **options)


def _quoted(numbers):
    return [str(number) for number in numbers]


def _uncompressed(rle):
    edges = np.flatnonzero(np.diff(coco_mask.decode(rle).ravel("F"), prepend=0))
    return {"size": rle["size"], "counts": np.diff([0, *edges, math.prod(rle["size"])]).tolist()}


def _with_boxes(files):
    return files.derive("results", "bbox", lambda record: record["box"])


def _crowded(files):
    return files.give([record | {"score": record["score"] / n} for n in range(1, 41) for record in files.results])


def _as_rles(files):
    return files.set("annotations", "segmentation", _rle)


def _tight(record):
    return coco_mask.toBbox(record["segmentation"]).tolist()


FIRST, SECOND, LAST = slice(1), slice(1, 2), slice(-1, None)
BOTH = "annotations results"
NAN, INFINITY = math.nan, math.inf

IDS = {
    "ann_id_zero": Case(lambda f: f.number(range(99)), warning="id 0"),
    "ann_ids_duplicate": Case(lambda f: f.number([1, 2, 3] * 33), warning="repeat"),
    "ann_ids_missing": Case(lambda f: f.set("annotations", "id", ABSENT)),
    "ann_ids_huge": Case(lambda f: f.set("annotations", "id", lambda id: 2**70 + id)),
    "ann_ids_mixed": Case(lambda f: f.number(["a", None, NAN, 7.0, 0.5, [99]])),
    "image_and_category_id_zero": Case(lambda f: f.images(lambda id: id - 1).categories(lambda id: id - 1)),
    "image_ids_string": Case(lambda f: f.images("yard_{:03}".format)),
    "category_ids_string": Case(lambda f: f.categories("kind {}".format)),
    "ids_mixed": Case(lambda f: f.images(lambda id: id if id % 2 else f"{id}x")),
    "ids_negative": Case(lambda f: f.images(lambda id: id - 5).categories(lambda id: id - 3)),
    "image_ids_53_bits": Case(lambda f: f.images(lambda id: 2**53 + id)),
    "image_ids_uint64": Case(lambda f: f.images(lambda id: 2**63 - 5 + id)),
    "ids_beyond_64_bits": Case(lambda f: f.images(lambda id: 10**30 + id).categories(lambda id: 2**64 + id)),
    "dt_category_id_quoted": Case(lambda f: f.set("results", "category_id", str)),
    "dt_image_id_padded": Case(lambda f: f.set("results", "image_id", "{:012}".format)),
    "dt_ids_quoted_floats": Case(lambda f: f.set("results", "image_id", "{}.0".format)),
    "gt_ids_quoted": Case(lambda f: f.set("images", "id", "{:04}".format).set("categories", "id", str)),
    "ann_image_id_quoted": Case(lambda f: f.set("annotations", "image_id", str)),
    "ids_float": Case(lambda f: f.set("results", "image_id", float).set("results", "category_id", float)),
    "gt_ids_float": Case(lambda f: f.set("images categories annotations", "id", float)),
    "last_id_float": Case(lambda f: f.set("results", "image_id", float, LAST)),
    "ids_in_lists": Case(lambda f: f.set(BOTH, "image_id", lambda id: [id]).set("images", "id", lambda id: [id])),
    "ids_rounded_apart": Case(lambda f: f.images(lambda id: id * 2**60 + 1).set("results", "image_id", float)),
    "ids_rounded_together": Case(
        lambda f: f.images(lambda id: 2**60 + id - 1).set("results", "image_id", float), "record 0: image_id"
    ),
    "id_spelled_twice": Case(
        lambda f: f.images(lambda id: "0" * id + "7").set("results", "image_id", 7), "record 0: image_id is 7"
    ),
    "id_fraction": Case(lambda f: f.set("results", "category_id", 1.5, SECOND), "record 1: category_id is 1.5"),
    "listed_id_fraction": Case(lambda f: f.set("images", "id", 1.5, SECOND), "images: record 1: id is 1.5"),
    "id_boolean": Case(lambda f: f.set("results", "category_id", True, SECOND), "record 1: category_id is True"),
    "image_id_null": Case(lambda f: f.set("annotations", "image_id", None, SECOND), "record 1: image_id is missing"),
    "categories_unsorted": as_reference(lambda f: f.categories(lambda id: id * 17 % 41)),
    "lists_reversed": Case(lambda f: f.lists(images=lambda given: given[::-1], categories=lambda given: given[::-1])),
    "image_listed_twice": Case(lambda f: f.lists(images=lambda given: [*given, given[1], {"id": 3}]), iou_type="segm"),
    "category_listed_twice": Case(lambda f: f.lists(categories=lambda given: given * 2)),
    "two_pictures_one_id": Case(
        lambda f: f.lists(images=lambda given: [*given, given[1] | {"file_name": "other.png"}]),
        "images: records 1 and 9 both have id 2, but file_name",
    ),
    "two_classes_one_id": Case(
        lambda f: f.lists(categories=lambda given: [*given, {"id": 1, "name": "other"}]), "records 0 and 5 .* name"
    ),
    "gt_unknown_image_id": as_reference(lambda f: f.set("annotations", "image_id", 8852, SECOND), warning="1 annot"),
    "unknown_category_id": Case(lambda f: f.set("results", "category_id", lambda id: id - 1), "category_id is 0"),
    "unknown_image_id": Case(lambda f: f.set("results", "image_id", 7741, SECOND), "record 1: image_id is 7741"),
}

VALUES = {
    "area_in_list": Case(lambda f: f.set("annotations", "area", lambda area: [area])),
    "score_in_lists": Case(lambda f: f.set("results", "score", lambda score: [[str(score)]])),
    "bbox_as_strings": Case(lambda f: f.set(BOTH, "bbox", _quoted)),
    "bbox_as_one_string": Case(lambda f: f.set(BOTH, "bbox", str)),
    "bbox_in_list": Case(lambda f: f.set(BOTH, "bbox", lambda box: [box])),
    "coordinates_in_lists": Case(lambda f: f.set(BOTH, "bbox", lambda box: [[number] for number in box])),
    "numbers_loosely_spelled": Case(lambda f: f.set("annotations", "area", " +0{} ".format)),
    "sizes_as_text": Case(lambda f: f.set("images", "width", str).set("images", "height", float), iou_type="segm"),
    "iscrowd_boolean": Case(lambda f: f.set("annotations", "iscrowd", bool)),
    "iscrowd_text": Case(lambda f: f.set("annotations", "iscrowd", lambda flag: str(bool(flag)))),
    "iscrowd_quoted": Case(lambda f: f.set("annotations", "iscrowd", str)),
    "iscrowd_word": Case(lambda f: f.set("annotations", "iscrowd", "many", SECOND), "record 1: iscrowd is 'many'"),
    "missing_iscrowd": Case(lambda f: f.set("annotations", "iscrowd", lambda flag: flag or ABSENT)),
    "missing_area": Case(lambda f: f.set("annotations", "area", ABSENT)),
    "missing_image_size": Case(lambda f: f.set("images", "width", ABSENT).set("images", "height", ABSENT)),
    "missing_info": Case(lambda f: f.lists(info=ABSENT)),
    "missing_names": Case(lambda f: f.set("images", "file_name", ABSENT).set("categories", "name", 7)),
    "missing_lists": Case(
        lambda f: f.lists(images=ABSENT, categories=None).give(lambda f: f.truth["annotations"]).set(BOTH, "score", 1),
        same_as=lambda f: f.give(copy.deepcopy(f.truth["annotations"])).set("results", "score", 1),
    ),
    **{
        f"placeholders {placeholder!r}": Case(
            lambda f, p=placeholder: (
                f.set("annotations", "area", p)
                .set("annotations", "iscrowd", lambda flag: flag or p)
                .set("annotations", "num_keypoints", p)
                .set(BOTH, "segmentation", p)
                .set(BOTH, "keypoints", p)
                .set("images", "width", p)
                .set("images", "neg_category_ids", p)
            )
        )
        for placeholder in (None, "", "N/A", [], {}, NAN)
    },
    "areas_minus_one": Case(lambda f: f.set("annotations", "area", -1)),
    "areas_zero": as_reference(lambda f: f.set("annotations", "area", 0), warning="area 0"),
    "unread_fields": Case(lambda f: f.set(BOTH, "notes", [{"image_id": NAN}, {"image_id": '}, {"image_id"'}] * 3)),
    "missing_score": Case(lambda f: f.set("results", "score", ABSENT, SECOND), "record 1: score is missing"),
    "nan_score": Case(lambda f: f.set("results", "score", NAN, SECOND), "record 1: score is nan"),
    "infinite_score": Case(lambda f: f.set("results", "score", "-inf", SECOND), "record 1: score is -inf"),
    "decimal_comma": Case(lambda f: f.set("results", "score", "0,5", SECOND), "record 1: score is '0,5'"),
    "two_scores": Case(lambda f: f.set("results", "score", [1, 2], SECOND), r"record 1: score is \[1, 2\]"),
    "infinite_area": Case(lambda f: f.set("annotations", "area", INFINITY, SECOND), "record 1: area is inf"),
    **{
        f"{name} bbox {box}": Case(lambda f, name=name, box=box: f.set(name, "bbox", box, SECOND), "record 1: bbox is")
        for name in BOTH.split()
        for box in ([0, 0, NAN, 1], [0, -INFINITY, 1, 1], [0, None, 1, 1], [1, 2, 3], [1] * 5, [[0, 0], [9, 9]], None)
    },
    "negative_box_size": Case(lambda f: f.set("annotations", "bbox", [9, 9, -4, -5], SECOND), "record 1: bbox .* neg"),
    "dt_negative_box_size": as_reference(lambda f: f.set("results", "bbox", [9, 9, -4, 5], SECOND)),
    "zero_box_size": as_reference(lambda f: f.set(BOTH, "bbox", [8, 8, 0, 0], slice(4))),
    "box_outside_image": Case(lambda f: f.set(BOTH, "bbox", lambda box: [box[0] - 64, box[1] + 200, *box[2:]])),
    "scores_all_equal": as_reference(lambda f: f.set("results", "score", 1)),
    "non_ascii_names": Case(lambda f: f.set("categories", "name", "caisse à outils, 樽, κώνος {}".format)),
}

SHAPES = {
    "clean_bbox": Case(lambda f: f),
    "empty_annotations": as_reference(lambda f: f.lists(annotations=[])),
    "missing_annotations": Case(lambda f: f.lists(annotations=None), same_as=lambda f: f.lists(annotations=[])),
    "empty_results": as_reference(lambda f: f.give([])),
    "empty_mask_results": as_reference(lambda f: f.give([]), iou_type="segm"),
    "empty_wrapped_results": Case(lambda f: f.give([]).wrap(), same_as=lambda f: f.give([]), iou_type="keypoints"),
    "max_dets_300": as_reference(_crowded, max_dets=(1, 10, 300)),
    "max_dets_100_300_1000": as_reference(_crowded, max_dets=(100, 300, 1000)),
    "results_as_dataset": Case(lambda f: f.wrap()),
    "results_as_dataset_other_folder": Case(
        lambda f: f.wrap(lambda image: image | {"file_name": f"C:\\val\\frame_{image['id']}.JPG"})
    ),
    "results_as_dataset_other_spelling": Case(lambda f: f.wrap(categories=lambda c: c | {"name": f"LABEL_{c['id']}"})),
    "results_as_dataset_other_ids": Case(
        lambda f: f.wrap(lambda image: image | {"id": 10 - image["id"]}), "images: record 0: file_name"
    ),
    "results_as_dataset_other_sequence": Case(
        lambda f: f.derive("images", "file_name", lambda image: f"{image['id']}/0.png").wrap(
            lambda image: image | {"id": 10 - image["id"]}
        ),
        "images: record 0: file_name",
    ),
    "results_as_dataset_other_classes": Case(
        lambda f: f.wrap(categories=lambda c: c | {"id": 6 - c["id"]}), "categories: record 0: name"
    ),
    "results_by_image": Case(lambda f: f.give({"1": f.results}), "must be a list of records"),
    "results_as_rows": Case(lambda f: f.give([*f.results[:2], [1] * 7]), "record 2 is .* must be an object"),
    "annotations_not_a_list": Case(lambda f: f.lists(annotations={"1": {}}), "annotations: it must be a list"),
    "wrong_order": Case(lambda f: f.swap(), "ground truth first"),
    "wrong_order_wrapped": Case(lambda f: f.wrap().swap(), "score is missing.* ground truth first"),
    "not_annotations": Case(lambda f: f.lists(images=ABSENT, annotations=ABSENT), "images and annotations are missing"),
    "clean_segm": Case(lambda f: f, iou_type="segm"),
    "results_uncompressed": Case(lambda f: f.set("results", "segmentation", _uncompressed), iou_type="segm"),
    "results_polygons": Case(
        lambda f: f.derive("results", "segmentation", lambda record: _diamond({"bbox": record["box"]})), iou_type="segm"
    ),
    "results_bbox_and_segm": as_reference(_with_boxes, iou_type="segm"),
    "results_bbox_placeholder": Case(lambda f: f.set("results", "bbox", []), iou_type="segm"),
    "boxes_scored_as_masks": Case(lambda f: f, "no result has a segmentation", iou_type="segm", results="bbox"),
    "masks_scored_as_boxes": Case(lambda f: f, results="segm"),
    "masks_then_boxes": as_reference(lambda f: _with_boxes(f).set("results", "bbox", ABSENT, FIRST), results="segm"),
    "bad_mask_scored_as_box": Case(
        lambda f: f.set("results", "segmentation", {"size": [240, 320], "counts": "11"}, slice(40, 41)),
        "record 40: segmentation has run lengths",
        results="segm",
    ),
    "objects_with_only_rles": Case(
        lambda f: _as_rles(f).set("annotations", "bbox", ABSENT),
        same_as=lambda f: _as_rles(f).derive("annotations", "bbox", _tight),
    ),
    "objects_with_only_polygons": Case(lambda f: f.set("annotations", "bbox", ABSENT), iou_type="segm"),
    "polygon_not_nested": Case(lambda f: f.set("annotations", "segmentation", lambda parts: parts[0]), iou_type="segm"),
    "polygon_as_strings": Case(
        lambda f: f.set("annotations", "segmentation", lambda parts: [_quoted(parts[0])]), iou_type="segm"
    ),
    "polygon_two_points_only": Case(
        lambda f: f.set("annotations", "segmentation", [[7, 1, 13, 7]], SECOND), "record 1: segm", iou_type="segm"
    ),
    "segmentation_empty": Case(
        lambda f: f.set("annotations", "segmentation", [], SECOND), "record 1: segmentation", iou_type="segm"
    ),
    "mask_size_mismatch": Case(
        lambda f: f.set("results", "segmentation", _rle([[0, 0, 9, 0, 9, 9]], 256), SECOND),
        "record 1: segmentation has the size",
        iou_type="segm",
    ),
    "clean_keypoints": Case(lambda f: f, iou_type="keypoints"),
    "keypoints_with_boxes": as_reference(_with_boxes, iou_type="keypoints"),
    "keypoints_with_masks": as_reference(
        lambda f: f.derive("results", "segmentation", lambda record: _rle(_diamond({"bbox": record["box"]}))),
        iou_type="keypoints",
    ),
    "keypoints_scored_as_boxes": Case(lambda f: f, results="keypoints"),
    "keypoints_nested": Case(
        lambda f: f.set(BOTH, "keypoints", lambda flat: np.reshape(flat, (-1, 3)).tolist()), iou_type="keypoints"
    ),
    "keypoints_as_strings": Case(lambda f: f.set(BOTH, "keypoints", _quoted), iou_type="keypoints"),
    "keypoints_uncounted": Case(lambda f: f.set("annotations", "num_keypoints", ABSENT), iou_type="keypoints"),
    "unlabelled_absent": Case(lambda f: f.set("annotations", "keypoints", [], slice(2, 3)), iou_type="keypoints"),
    "unlabelled_null": Case(
        lambda f: f.set("annotations", "keypoints", [None, NAN, 0] * 17, slice(2, 3)), iou_type="keypoints"
    ),
    "labelled_absent": Case(
        lambda f: f.set("annotations", "keypoints", None, SECOND), "record 1: keypoints", iou_type="keypoints"
    ),
    "keypoints_not_17": Case(
        lambda f: f.set(BOTH, "keypoints", lambda flat: flat[:15]), "sigmas", iou_type="keypoints"
    ),
}

# These exist only as text.
SAVED = {
    **{
        name: Case(lambda f, codec=codec: f.set("categories", "name", "é{}".format).saved(lambda t: t.encode(codec)))
        for name, codec in {"utf8_bom": "utf-8-sig", "utf16": "utf-16", "latin1": "latin-1"}.items()
    },
    "latin1_ids": Case(lambda f: f.images("é{}".format).saved(lambda text: text.encode("latin-1")), "UTF-8"),
    "indented_crlf": Case(
        lambda f: f.saved(
            lambda text: f"\n {json.dumps(json.loads(text), indent=8, sort_keys=True)}\n".replace("\n", "\r\n").encode()
        )
    ),
    "compact": Case(lambda f: f.saved(lambda text: text.replace(" ", "").encode())),
    "truncated_results": Case(lambda f: f.saved(results=lambda t: t[:-70].encode() + b"\n"), "valid JSON .* cut off"),
    "truncated_between_records": Case(lambda f: f.saved(results=lambda t: t[:-1].encode()), "valid JSON .* cut off"),
    "truncated_truth": Case(lambda f: f.saved(lambda text: text[:-900].encode(), str.encode), "valid JSON .* cut off"),
    "appended_twice": Case(lambda f: f.saved(results=lambda text: f"{text}\n{text}".encode()), "line 2.* Extra data"),
    "python_repr": Case(lambda f: f.saved(results=lambda text: text.replace('"', "'").encode()), "line 1, byte 2 "),
    "empty_file": Case(lambda f: f.saved(results=lambda text: b""), "is empty"),
    "compressed": Case(lambda f: f.saved(results=lambda text: b"\x1f\x8b\x08\x00\xff"), "not a readable gzip"),
    "nested_too_deeply": Case(lambda f: f.saved(results=lambda text: b"[" * 100_000), "nested too deeply"),
    "endless_number": Case(lambda f: f.saved(results=lambda text: b'[{"score": %s}]' % (b"1" * 9999)), "digits"),
}

CASES = IDS | VALUES | SHAPES | SAVED
