"""gpucoco.compat.mask and the codec beneath it against pycocotools.mask, bit for bit."""

import hashlib
import platform
import sys

import numpy as np
import pytest
from pycocotools import mask as theirs

from gpucoco import InvalidAnnotation
from gpucoco.compat import mask as ours
from tests.mask_scenes import SIZES, as_counts, random_mask, random_polygon

pytestmark = pytest.mark.kernels
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


def assert_same(our_value, their_value):
    assert type(our_value) is type(their_value)
    if isinstance(their_value, np.ndarray | np.generic):
        assert (our_value.dtype, our_value.shape) == (their_value.dtype, their_value.shape)
        assert our_value.flags.f_contiguous == their_value.flags.f_contiguous
        assert our_value.tobytes() == their_value.tobytes()
    else:
        assert our_value == their_value


def both(name, *arguments):
    expected = getattr(theirs, name)(*arguments)
    assert_same(getattr(ours, name)(*arguments), expected)
    return expected


@pytest.mark.parametrize("size", SIZES)
def test_every_function_on_random_masks(size):
    rng = np.random.default_rng(size)
    pixels = np.asfortranarray(np.stack([random_mask(rng, *size) for _ in range(24)], axis=2), np.uint8)
    rles = both("encode", pixels)
    assert ours.encode(np.ascontiguousarray(pixels)) == rles
    assert both("encode", pixels[:, :, 5]) == ours.encode(np.ascontiguousarray(pixels[:, :, 5])) == rles[5]
    for name in ("decode", "area", "toBbox"):
        both(name, rles)
        both(name, rles[3])
        both(name, {**rles[4], "counts": rles[4]["counts"].decode()})
    both("iou", rles[:11], rles[8:], rng.integers(2, size=16).tolist())
    for count in (1, 2, 2, 3, 7):
        chosen = [rles[n] for n in rng.integers(len(rles), size=count)]
        both("merge", chosen)
        both("merge", chosen, True)


def test_polygons_fill_the_same_pixels_on_every_machine():
    """The digest is that of pycocotools on x86-64."""
    polygons = (np.random.RandomState(0).randint(-50, 1000, (2000, 10)) / 10).tolist()
    for codec in (ours,) if IS_ARM else (ours, theirs):
        counts = b" ".join(rle["counts"] for rle in codec.frPyObjects(polygons, 90, 80))
        assert hashlib.sha256(counts).hexdigest()[:16] == "e47ba330a31a239a"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.skipif(IS_ARM, reason="pycocotools fuses multiply-adds there, which moves some pixels")
def test_polygons_and_boxes(size):
    rng = np.random.default_rng(size)
    polygons = [random_polygon(rng, *size) for _ in range(400)]
    both("frPyObjects", [*polygons, [], [1.0, 1.0], [0.0, 0.0, 9.0, 9.0], [0, 0, 9, 0, 9, 9, 4]], *size)
    both("frPyObjects", [(rng.normal(size=8) * 3000).round(1).tolist() for _ in range(30)], *size)
    boxes = (rng.uniform(-0.2, 1, (50, 4)) * max(size)).round(1)
    rles = both("frPyObjects", boxes, *size)
    assert ours.frPyObjects(boxes.tolist(), *size) == rles
    assert ours.frPyObjects(boxes[0].tolist(), *size) == rles[0]
    assert ours.frPyObjects(polygons[0], *size) == theirs.frPyObjects(polygons[:1], *size)[0]
    both("iou", boxes[:30], boxes[20:].tolist(), rng.integers(2, size=30).tolist())


@pytest.mark.parametrize("size", SIZES)
def test_runs_of_length_zero(size):
    rng = np.random.default_rng(size)
    pixels = [random_mask(rng, *size) for _ in range(12)]
    rles = both("frPyObjects", [as_counts(mask, rng) for mask in pixels], *size)
    both("frPyObjects", as_counts(pixels[0], rng), *size)
    both("decode", rles)
    both("area", rles)
    both("merge", rles[:1])
    assert ours.merge(rles[:2]) == ours.encode(pixels[0] | pixels[1])
    assert_same(ours.toBbox(rles), theirs.toBbox([ours.encode(mask) for mask in pixels]))


def test_long_strings():
    pixels = np.asfortranarray(np.random.default_rng(0).random((300, 400)) < 0.3, np.uint8)
    rle = both("encode", pixels)
    assert len(rle["counts"]) > 40_000
    both("decode", rle)


@pytest.mark.skipif(sys.platform == "win32", reason="pycocotools' `long` has 32 bits there")
def test_the_largest_image():
    side = 65_535
    rles = both("frPyObjects", [{"size": [side, side], "counts": [3, side * side - 10, 2, 4, 1]}], side, side)
    assert ours.area(rles[0]) == side * side - 6  # pycocotools misreads counts this large
    assert ours.toBbox(rles[0]).tolist() == [0, 0, side, side]


def test_nothing_and_mismatches():
    small, large = (theirs.encode(np.ones(size, np.uint8, order="F")) for size in ((3, 4), (4, 4)))
    empty = theirs.encode(np.zeros((5, 5), np.uint8, order="F"))
    for name in ("area", "toBbox", "merge"):
        both(name, [])
    both("encode", np.ones((0, 4), np.uint8))
    both("encode", np.ones((3, 4, 0), np.uint8))
    both("merge", [small, large])
    both("iou", [], [small], [0])
    both("iou", [small, large, empty], [large, small], [0, 1])
    with pytest.raises(InvalidAnnotation, match="differ in size"):
        ours.decode([small, large])
    with pytest.raises(InvalidAnnotation, match="iscrowd"):
        ours.iou([small], [small], [])
    with pytest.raises(InvalidAnnotation, match="gt must be"):
        ours.iou([[0, 0, 1, 1]], [small], [0])
    with pytest.raises(InvalidAnnotation, match="mask 1 has run lengths that do not add up"):
        ours.decode([small, {"size": [3, 4], "counts": b"4"}])
    for counts, message in (("", "do not add up"), ("4", "do not add up"), ("é", "not a COCO run-length string")):
        with pytest.raises(InvalidAnnotation, match=message):
            ours.area({"size": [3, 4], "counts": counts})
