"""Damaged RLEs, wild polygons and odd dense views: each must be refused, or give exactly the expected pixels.

The suite runs a few seeds. For more, set GPUCOCO_FUZZ_SEEDS and run the sanitizer test of test_kernel_builds.py.
"""

import numpy as np
from pycocotools import mask as coco_mask

from gpucoco.backend import backend_for
from gpucoco.geometry.masks import rle
from gpucoco.geometry.masks.codec import decode_masks, encode_counts, encode_masks
from gpucoco.geometry.masks.forms import Forms, spread
from gpucoco.geometry.masks.iou import describe_masks
from gpucoco.geometry.masks.runs import BadMask
from tests.mask_scenes import SIZES, as_rle, random_mask, random_polygons, rasterised


def assert_reads_as(device, mask, size, expected):
    """`expected` is None for a mask that must be refused. Returns whether it was taken."""
    backend = backend_for(device)
    with backend.active():
        status = backend.new_statuses()
        try:
            forms = Forms(*spread([mask], (1,)), np.ones(1, bool))
            forms.sizes[:] = size
            masks = forms.to_runs(backend, status)
            rle.raise_fault(backend.download(status))
        except BadMask:
            assert expected is None, mask
            return False
        assert expected is not None, mask
        described, encoded = describe_masks(backend, masks), as_rle(expected)
        assert (decode_masks(backend, masks, *size)[:, :, 0] == expected).all(), mask
        assert encode_masks(backend, masks)[0]["counts"].decode() == encoded["counts"], mask
        assert (backend.download(described["box"])[0] == coco_mask.toBbox(encoded)).all(), mask
        assert backend.download(described["area"])[0] == expected.sum(), mask
    return True


def plain_decode(string, height, width):
    """By the format's definition, in unbounded integers. None unless the string is sound."""
    counts, digits = [], []
    for code in string:
        digits.append(code - 48)
        if not 0 <= digits[-1] < 64 or len(digits) > 7:
            return None
        if digits[-1] < 32:
            stored = sum(d % 32 << 5 * place for place, d in enumerate(digits)) - (digits[-1] // 16 << 5 * len(digits))
            counts.append(stored + (counts[-2] if len(counts) > 2 else 0))
            digits = []
    if digits or sum(counts) != height * width or min(counts) < 0:
        return None
    return (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(width, height).T


def fuzz_strings(device, seed):
    rng = np.random.default_rng(seed)
    size = SIZES[rng.integers(len(SIZES) - 2)]
    string = bytearray(as_rle(random_mask(rng, *size))["counts"].encode())
    for _ in range(rng.choice([0, 1, 1, 2, 8])):
        at, length = rng.integers(len(string) + 1), rng.choice([1, 1, 2, 7, 40])
        low, high = [(0, 256), (48, 112), (80, 112), (48, 49), (111, 112)][rng.integers(5)]
        string[at : at + rng.choice([0, length])] = rng.integers(low, high, rng.choice([0, length]), np.uint8).tobytes()
    if rng.random() < 0.2:  # the sum stays right
        pixels = size[0] * size[1]
        edges = rng.integers(-2, pixels + 3, rng.integers(80))
        counts = np.diff(np.sort(edges), prepend=0, append=pixels)
        string = encode_counts(backend_for("cpu"), counts)
    return assert_reads_as(device, {"size": size, "counts": bytes(string)}, size, plain_decode(string, *size))


def fuzz_polygons(device, seed):
    rng = np.random.default_rng(seed)
    size = SIZES[rng.integers(len(SIZES))]
    polygons = random_polygons(rng, *size)
    wild = [0, -0.1, -0.3, -0.5, 0.3, 0.5, 5e-324, *size, 2e3, -2e3, 3e4, -3e4, 1e6 + 1, 1e300, np.inf, np.nan]
    for _ in range(rng.choice([0, 1, 3, 9])):
        part = polygons[rng.integers(len(polygons))]
        part[rng.integers(len(part))] = float(rng.choice(wild))
    polygons += [rng.uniform(-5, 50, 2 * rng.integers(3)).tolist() for _ in range(rng.integers(3))]
    is_sound = all(abs(coordinate) <= 1e6 for part in polygons for coordinate in part)
    return assert_reads_as(device, polygons, size, rasterised(polygons, *size) if is_sound else None)


def fuzz_dense(device, seed):
    """A window of an array of any size, so that the wide loads meet every alignment and both ends of the memory."""
    rng = np.random.default_rng(seed)
    size = rng.integers(1, [(20, 20), (150, 150), (40, 1200), (2200, 20)][rng.integers(4)]).tolist()
    pixels, margins = random_mask(rng, *size), rng.choice([0, 0, 1, 5], (2, 2))
    stored = np.pad(pixels, margins, constant_values=True).astype(
        rng.choice(list("?hefd")), order=rng.choice(list("CF"))
    )
    window = stored[margins[0, 0] :, margins[1, 0] :][: size[0], : size[1]]
    return assert_reads_as(device, device.put(window), size, pixels)
