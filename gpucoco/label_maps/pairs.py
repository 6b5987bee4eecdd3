"""The passes over the pixels: from logits to labels, from segments to rims, and from two maps to counts of pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.backend.source import enum
from gpucoco.backend.transfers import LARGEST_STAGED
from gpucoco.label_maps.maps import DeviceMaps, new_maps
from gpucoco.profiling import stage

_PAIR_BYTES = 16  # in the list of pairs
_FIRST_PAIRS = LARGEST_STAGED // _PAIR_BYTES  # So many can be downloaded without a wait.


class Pairs(NamedTuple):
    """The pixels of each pair of labels that occurs, sorted by image, true label and predicted label. All are int64."""

    slot: NDArray[np.int64]  # The image's position in its batch.
    target: NDArray[np.int64]
    predicted: NDArray[np.int64]
    pixels: NDArray[np.int64]

    def where(self, rows: NDArray[Any]) -> Pairs:
        return Pairs(*(column[rows] for column in self))


@stage("label logits")
def label_logits(
    backend: Backend,
    logits: DeviceMaps,
    placements: Array,
    sizes: NDArray[np.int64],
    *,
    align_corners: bool,
    threshold: float,
) -> DeviceMaps:
    """Each pixel's best class at these sizes, or -1 near a NaN."""
    labels = new_maps(backend, sizes, "int16")
    rows, width = logits.sizes.max(axis=0).tolist()
    strip = enum("LogitStrip")["CPU_STRIP" if backend.device == "cpu" else "GPU_STRIP"]
    strips = -(-width // strip)
    given, results = backend.upload_all([logits.rows, labels.rows])
    backend.launch(
        "label_logits",
        len(sizes) * rows * strips,
        logits=given,
        placements=placements,
        align_corners=align_corners,
        threshold=threshold,
        most_rows=rows,
        strips=strips,
        results=results,
        cost=min(strip, width) * int(logits.channels[0]) // 4 + 1,
    )
    return labels


@stage("rims")
def with_rims(backend: Backend, maps: DeviceMaps, dilation_ratio: float) -> DeviceMaps:
    """Twice each label, plus 1 on the rim of its segment."""
    marked = new_maps(backend, maps.sizes, "int32")
    diagonals = np.sqrt((maps.sizes**2).sum(axis=1))
    radii = np.maximum(1, np.round(dilation_ratio * diagonals)).astype(np.int64)
    given, results, own_radii = backend.upload_all([maps.rows, marked.rows, radii])
    rows, width = maps.sizes.max(axis=0).tolist()
    strips = -(-width // backend.vector)
    shared = {"results": results, "radii": own_radii}
    backend.launch("mark_rims", len(radii) * rows, maps=given, most_rows=rows, cost=width + 1, **shared)
    backend.launch("widen_rims", len(radii) * strips, strips=strips, cost=rows * backend.vector + 1, **shared)
    return marked


class PairCount:
    """A count that has been launched, with room for at least `room` pairs in each image.

    Attributes:
        awaited: What `overflowed` and `pairs` need downloaded.
        nbytes: What it holds on the device until then.
    """

    @stage("count pairs")
    def __init__(
        self, backend: Backend, targets: DeviceMaps, predictions: DeviceMaps, room: int, has_rims: bool
    ) -> None:
        self._backend = backend
        images = len(targets.rows)
        bits = (max(room, 2) - 1).bit_length() + 1
        self.room = 1 << bits - 1
        tables = {
            "bits": bits,
            "keys": backend.zeros(images << bits, np.uint64),
            "pixels": backend.zeros(images << bits, np.uint32),
            "entries": (entries := backend.zeros(images + 1, np.uint32)),
        }
        pixels = int(targets.sizes[:, 0] @ targets.sizes[:, 1]) // images
        bands = pixels // backend.band_pixels + 1
        true_maps, predicted_maps = backend.upload_all([targets.rows, predictions.rows])
        backend.launch(
            "count_label_pairs",
            images * bands,
            targets=true_maps,
            predictions=predicted_maps,
            has_rims=has_rims,
            bands=bands,
            tables=tables,
            cost=pixels // bands // 4 + 1,
        )
        self._listed = listed = backend.zeros((images * (self.room + 1), 4), np.int32)
        backend.launch(
            "list_label_pairs", images << bits, tables=tables, images=images, room=len(listed), listed=listed
        )
        self.awaited = [entries, listed[:_FIRST_PAIRS]]
        self.nbytes = backend.footprint(listed.nbytes) + backend.footprint(entries.nbytes)

    def overflowed(self, downloaded: Sequence[NDArray[Any]]) -> NDArray[np.intp]:
        """The images that have more pairs than room."""
        return np.flatnonzero(downloaded[0][:-1] > self.room)

    def pairs(self, downloaded: Sequence[NDArray[Any]]) -> Pairs:
        """After an overflow, only some of them."""
        count = int(downloaded[0][-1])
        listed = downloaded[1][:count] if count <= _FIRST_PAIRS else self._backend.download(self._listed[:count])
        slot, target, predicted, _ = columns = listed.T.astype(np.int64, order="C")
        return Pairs(*columns[:, _order(slot, target, predicted)])


def _order(*keys: NDArray[np.int64]) -> NDArray[np.intp]:
    """Major key first. One sort of the keys joined is several times quicker than a sort for each."""
    lowest = [int(key.min(initial=0)) for key in keys]
    joined = np.zeros(len(keys[0]), np.int64)
    values = 1
    for key, low in zip(keys, lowest, strict=True):
        values *= (span := int(key.max(initial=0)) - low + 1)
        if values >= 2**63:
            return np.lexsort(keys[::-1])
        joined = joined * span + (key - low)
    return joined.argsort()
