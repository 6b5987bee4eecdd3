"""Which images have been given.

Both registers only grow, and each state of an evaluator has a mark that says how much of its register counts. An update
claims its images beyond the mark. If the update fails, the mark stays, and the next one starts by wiping those claims.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.data.ids import Id, Ids, id_array, plain_id, spelled_number
from gpucoco.errors import InvalidAnnotation
from gpucoco.pipeline.intake import Intake, exact_ids
from gpucoco.pipeline.plan import Plan

_UNCLAIMED = np.iinfo(np.uint64).max


class Claim(NamedTuple):
    """An update's claim on its images. Those that the device counts are in the intakes' status words instead."""

    slot_images: list[Array]  # For each intake, this has every slot's image index, or -1 for a slot that is left out.
    mark: int  # This is the mark of the state in which the update has succeeded.
    new: int = 0
    repeated: int = 0


class ListedImages:
    """The images of a dataset. Claims are kept on the device, so that ids need not leave it.

    Every slot that is ever given has a ticket, counting up from 1, and the mark is the next ticket.
    """

    def __init__(self, backend: Backend, plan: Plan, given: NDArray[np.int32] | None = None) -> None:
        self._backend = backend
        self._lookup = plan.image_lookup(backend)
        self._keep_first = plan.duplicates == "first"
        owner = np.full(len(plan.images or ()), _UNCLAIMED)
        if given is not None:
            owner[given] = 0
        self._owner = backend.upload(owner)
        self._last_batch = backend.zeros(len(owner), np.uint64)
        self._last_claimed_from = 0
        self.first_mark = 1

    def arrays(self) -> Iterator[tuple[str, Array]]:
        yield from (("owner", self._owner), ("last_batch", self._last_batch))

    def count(self, mark: int) -> int:
        """How many image indices there are."""
        return len(self._owner)

    def claim(self, intakes: Sequence[Intake], mark: int) -> Claim:
        """Only the first intake has rows; another merely names images."""
        backend = self._backend
        claims = self._owner, self._last_batch, mark
        if self._last_claimed_from == mark:
            backend.launch("release_images", len(self._owner), claims)
        self._last_claimed_from = mark
        slot_images: list[Array] = []
        tickets = 1
        for intake in intakes:
            slots = intake.slots
            exclusive = intake.per_image and not slot_images
            if intake.image_ids is None:
                if slots:
                    raise intake.batch.error("image_ids must be given, to say which of the dataset's images these are")
                intake.image_ids = np.empty(0, np.int64)
            slot_image = backend.empty(slots, np.int32)
            ids, images = intake.ids("image_ids", self._lookup)
            backend.launch(
                "claim_images", slots, ids, images, claims, exclusive, self._keep_first, slot_image, intake.status
            )
            if exclusive and self._keep_first:
                backend.launch("drop_later_copies", slots, claims, slot_image)
            slot_images.append(slot_image)
            tickets = max(tickets, slots)
        return Claim(slot_images, mark + tickets)

    def given(self, mark: int) -> NDArray[np.int32]:
        """The indices of the images given, ascending."""
        return np.flatnonzero(self._backend.download(self._owner) < mark).astype(np.int32)

    def ids(self, mark: int) -> None:
        """The dataset has them."""


class ArrivingImages:
    """Images that come with their own ground truth, numbered as they arrive. The mark is how many there are.

    Their ids, if they have any, stay on the host.
    """

    def __init__(self, backend: Backend, plan: Plan, count: int = 0, ids: Sequence[Id] | None = None) -> None:
        self._backend = backend
        self._keep_first = plan.duplicates == "first"
        self._wanted = None if plan.params.image_ids is None else Ids(plan.params.image_ids)
        self._index: dict[Id, int] = dict(zip(ids or (), itertools.count()))
        self._labels: dict[
            Id, list[int]
        ] = {}  # To tell true repeats, this has the labels of each image's ground truth.
        self.first_mark = count

    def arrays(self) -> Iterator[tuple[str, Array]]:
        yield from ()

    def count(self, mark: int) -> int:
        return mark

    def claim(self, intakes: Sequence[Intake], mark: int) -> Claim:
        """The intakes are the detections, the targets and perhaps further ids. One without ids follows the others."""
        while len(self._index) > mark:
            self._index.popitem()
        for intake in intakes:
            if intake.image_ids is None and not intake.per_image and intake.rows:
                raise intake.batch.error("flat columns need image_ids or counts, to say which image each row is in")
        # The targets come first, because their spelling of an id is the image's, as a dataset's is.
        with_ids = [intake for intake in intakes[1:] if intake.image_ids is not None and intake.slots]
        with_ids += [intake for intake in intakes[:1] if intake.image_ids is not None and intake.slots]
        by_position = [intake for intake in intakes if intake.image_ids is None and intake.per_image]
        if with_ids or any(intake.slots for intake in by_position):
            needs_ids = bool(self._index) if mark else self._wanted is not None or bool(with_ids)
            if bool(with_ids) != needs_ids:
                raise InvalidAnnotation(
                    "image_ids must be given in every batch or in none, and always with Params(image_ids)"
                )

        slot_ids: dict[Intake, NDArray[Any]] = {}
        indices: dict[Intake, NDArray[np.int32]] = {}
        known: list[Id] = []
        repeated = 0
        for intake in with_ids:
            starts, ids = self._read_ids(intake, known)
            known += ids
            places, repeats = self._index_images(intake, starts, ids, mark)
            lengths = np.diff(starts, append=intake.slots)
            indices[intake] = np.repeat(np.array(places, np.int32), lengths)
            if self._keep_first:
                slot_ids[intake] = np.repeat(id_array(ids), lengths)
            repeated = max(repeated, repeats)  # The other side repeats the same images.
        new = len(self._index) - mark if with_ids else by_position[0].slots if by_position else 0

        leader = next((intake for intake in with_ids if intake.per_image), None)
        for intake in by_position:
            if leader is None and with_ids:
                raise intake.batch.error("image_ids must be given, since the other side has one per row")
            indices[intake] = np.arange(mark, mark + new, dtype=np.int32) if leader is None else indices[leader]
            if intake.slots != len(indices[intake]):
                raise intake.batch.error(
                    f"there are {intake.slots} images, but {len(indices[intake])} on the other side"
                )
        targets = intakes[1]
        if slot_ids and targets.slots:
            self._compare_labels(targets, slot_ids.get(targets, slot_ids.get(leader or targets)), indices[targets])
        nothing = np.empty(0, np.int32)
        return Claim([self._backend.upload(indices.get(each, nothing)) for each in intakes], mark + new, new, repeated)

    def _read_ids(self, intake: Intake, known: list[Id]) -> tuple[NDArray[np.intp], list[Id]]:
        """The first slot of each run of equal ids, and its id: in the spelling of `known`, where that has it."""
        assert intake.image_ids is not None
        given = self._backend.to_host(intake.image_ids, "image_ids")
        starts = np.arange(len(given))
        if not intake.per_image:
            starts = np.flatnonzero(np.concatenate([[True], given[1:] != given[:-1]]))
        if given.dtype.kind == "f" and (rounded := np.abs(given) >= exact_ids(intake.image_ids.dtype)).any():
            raise intake.fault("UNKNOWN_IMAGE", int(rounded.argmax()))
        ids = []
        for slot, value in zip(starts.tolist(), given[starts].tolist(), strict=True):
            try:
                ids.append(plain_id(value))
            except TypeError:
                raise intake.batch.error(f"image_ids[{slot}] is {value!r}; it must be an integer or text") from None
        if ids == known or (intake.batch.KIND == "targets" and not known):
            return starts, ids
        listed = Ids(known)
        example = next(itertools.chain(known, self._index), None)
        places = zip(ids, listed.places(ids), strict=True)
        return starts, [listed.values[place] if place >= 0 else _spelled_like(example, id) for id, place in places]

    def _index_images(
        self, intake: Intake, starts: NDArray[np.intp], ids: list[Id], mark: int
    ) -> tuple[list[int], int]:
        """The index for each id, or -1 if it is left out; and how many are left out as repeats."""
        indices = []
        in_batch = set()
        repeats = 0
        for run, id in enumerate(ids):
            if self._wanted is not None and self._wanted.position(id) < 0:
                indices.append(-1)
            elif self._index.get(id, mark) < mark or (intake.per_image and id in in_batch):
                if not self._keep_first:
                    raise intake.fault("REPEATED_IMAGE", int(starts[run]))
                repeats += intake.per_image or id not in in_batch
                indices.append(-1)
            else:
                indices.append(self._index.setdefault(id, len(self._index)))
            in_batch.add(id)
        return indices, repeats

    def _compare_labels(self, targets: Intake, slot_ids: Any, slot_images: NDArray[np.int32]) -> None:
        """Refuses to drop an image as a repeat if its ground truth has other labels than the first copy's."""
        slots, labels = targets.labels_by_slot()
        ids = slot_ids.tolist()
        # A flat batch has a slot for each row, and so only one copy of an image.
        copy_of = list(range(len(ids))) if targets.per_image else ids
        copies = collections.defaultdict(list)
        for slot, label in zip(slots.tolist(), labels.tolist(), strict=True):
            copies[copy_of[slot]].append(label)
        for slot in dict(zip(copy_of, range(len(ids)), strict=True)).values():
            own = sorted(copies[copy_of[slot]])
            if slot_images[slot] >= 0:
                self._labels[ids[slot]] = own
            elif self._labels.get(ids[slot], own) != own:
                raise targets.batch.error(
                    f"image {ids[slot]!r} was already given with other ground truth, so it is no repeat. Give each "
                    "image an id of its own, or give no ids"
                )

    def given(self, mark: int) -> NDArray[np.int32]:
        return np.arange(mark, dtype=np.int32)

    def ids(self, mark: int) -> list[Id] | None:
        """In order of arrival, or None if the images have none."""
        return list(itertools.islice(self._index, mark)) or None


def _spelled_like(example: Id | None, id: Id) -> Id:
    """An id that the ground truth does not name, as a number if the ground truth's ids are numbers, else as text."""
    if isinstance(example, str):
        return str(id)
    number = spelled_number(id)
    return id if example is None or number is None else number
