"""Which images have been given.

Both registers only grow, and each state of an evaluator has a mark that says how much of its register counts. An update
claims its images beyond the mark. If the update fails, the mark stays, and the next one starts by wiping those claims.
"""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import Array, Backend, Table
from gpucoco.data.float_ids import exact_below
from gpucoco.data.ids import Id, Ids, id_array, plain_id, spelled_number
from gpucoco.data.lookup import Lookup
from gpucoco.data.reader import BatchReader
from gpucoco.errors import InvalidAnnotation


class ImageRules(NamedTuple):
    """Which images a task takes."""

    listed: Ids | None  # A dataset's, or None if the images arrive with their ground truth.
    lookup: Lookup | None  # From the listed ids to their indices, on the device.
    wanted: Sequence[Id] | None  # Other arriving images are dropped.
    keep_first: bool  # A repeated image is dropped, and not refused.
    # The slot (or -1) and the label of each row of a batch's ground truth, which tell a repeat from another image.
    read_labels: Callable[[BatchReader], Sequence[NDArray[Any]]]


class Claim(NamedTuple):
    """An update's claim on its images. Those that the device counts are in the readers' status words instead."""

    slot_images: list[Array]  # For each reader, every slot's image index, or -1 for a slot that is left out.
    mark: int  # The mark of the state in which the update has succeeded.
    new: int = 0
    repeated: int = 0


class ListedImages:
    """The images of a dataset. Claims are kept on the device, so that ids need not leave it.

    Every slot that is ever given has a ticket, counting up from 1, and the mark is the next ticket.
    """

    def __init__(self, backend: Backend, rules: ImageRules, given: NDArray[np.int32] | None = None) -> None:
        assert rules.lookup is not None
        self._backend = backend
        self._lookup = rules.lookup
        self._keep_first = rules.keep_first
        self._count = len(rules.listed or ())
        if given is not None:
            owners = np.zeros(2 * self._count, np.uint64)
            owners[given] = ~np.uint64(0)  # Ticket 0.
            self._claims = backend.upload(owners)
        self._last_claimed_from = 0
        self.first_mark = 1

    @cached_property
    def _claims(self) -> Array:
        """It is made at its first use. Made during a reset, it could keep a large block from being released."""
        return self._backend.zeros(2 * self._count, np.uint64)

    @cached_property
    def _halves(self) -> Table:
        return {"owner": self._claims[: self._count], "last_batch": self._claims[self._count :]}

    def arrays(self) -> Iterator[tuple[str, Array]]:
        yield "claims", self._claims

    def count(self, mark: int) -> int:
        """How many image indices there are."""
        return self._count

    def _claims_from(self, mark: int) -> dict[str, Any]:
        return {**self._halves, "first_ticket": mark}

    def claim(self, readers: Sequence[BatchReader], mark: int) -> Claim:
        """Only the first reader has rows; another merely names images."""
        backend = self._backend
        claims = self._claims_from(mark)
        if self._last_claimed_from == mark:
            backend.launch("release_images", self._count, claims=claims)
        self._last_claimed_from = mark
        slot_images: list[Array] = []
        tickets = 1
        for reader in readers:
            slots = reader.slots
            exclusive = reader.per_image and not slot_images
            if reader.image_ids is None:
                if slots:
                    raise reader.batch.error("image_ids must be given, to say which of the dataset's images these are")
                reader.image_ids = np.empty(0, np.int64)
            slot_image = backend.empty(slots, np.int32)
            ids, images = reader.ids("image_ids", self._lookup)
            backend.launch(
                "claim_images",
                slots,
                ids=ids,
                images=images,
                claims=claims,
                slot_is_image=exclusive,
                keep_first=self._keep_first,
                slot_image=slot_image,
                status=reader.status,
            )
            if exclusive and self._keep_first:
                backend.launch("drop_later_copies", slots, claims=claims, slot_image=slot_image)
            slot_images.append(slot_image)
            tickets = max(tickets, slots)
        return Claim(slot_images, mark + tickets)

    def release_if_faulty(self, readers: Sequence[BatchReader], claim: Claim, allow_non_finite: bool) -> None:
        """Has the device give up a bad batch's claims, so that later ones may have its images before it is settled.

        The readers' statuses must be consecutive.
        """
        for reader, slot_image in zip(readers, claim.slot_images, strict=True):
            self._backend.launch(
                "release_if_faulty",
                reader.slots,
                status=readers[0].status,
                statuses=len(readers),
                allow_non_finite=allow_non_finite,
                claims=self._claims_from(0),
                slot_image=slot_image,
            )

    def given(self, mark: int) -> NDArray[np.int32]:
        """The indices of the images given, ascending."""
        return np.flatnonzero(~self._backend.download(self._halves["owner"]) < mark).astype(np.int32)

    def ids(self, mark: int) -> None:
        """The dataset has them."""


class ArrivingImages:
    """Images that come with their own ground truth, numbered as they arrive. The mark is how many there are.

    Their ids, if they have any, stay on the host.
    """

    def __init__(self, backend: Backend, rules: ImageRules, count: int = 0, ids: Sequence[Id] | None = None) -> None:
        self._backend = backend
        self._keep_first = rules.keep_first
        self._read_labels = rules.read_labels
        self._wanted = None if rules.wanted is None else Ids(rules.wanted)
        self._index: dict[Id, int] = dict(zip(ids or (), itertools.count()))
        # The labels of each image's ground truth, which tell a true repeat.
        self._labels: dict[Id, list[int]] = {}
        self.first_mark = count

    def arrays(self) -> Iterator[tuple[str, Array]]:
        yield from ()

    def count(self, mark: int) -> int:
        return mark

    def claim(self, readers: Sequence[BatchReader], mark: int) -> Claim:
        """The readers are the detections, the targets and perhaps further ids. One without ids follows the others."""
        while len(self._index) > mark:
            self._index.popitem()
        for reader in readers:
            if reader.image_ids is None and not reader.per_image and reader.rows:
                raise reader.batch.error("flat columns need image_ids or counts, to say which image each row is in")
        # The targets come first, because their spelling of an id is the image's, as a dataset's is.
        with_ids = [reader for reader in readers[1:] if reader.image_ids is not None and reader.slots]
        with_ids += [reader for reader in readers[:1] if reader.image_ids is not None and reader.slots]
        by_position = [reader for reader in readers if reader.image_ids is None and reader.per_image]
        if with_ids or any(reader.slots for reader in by_position):
            needs_ids = bool(self._index) if mark else self._wanted is not None or bool(with_ids)
            if bool(with_ids) != needs_ids:
                raise InvalidAnnotation(
                    "image_ids must be given in every batch or in none, and always with Params(image_ids)"
                )

        slot_ids: dict[BatchReader, NDArray[Any]] = {}
        indices: dict[BatchReader, NDArray[np.int32]] = {}
        known: list[Id] = []
        repeated = 0
        for reader in with_ids:
            starts, ids = self._read_ids(reader, known)
            known += ids
            places, repeats = self._index_images(reader, starts, ids, mark)
            lengths = np.diff(starts, append=reader.slots)
            indices[reader] = np.repeat(np.array(places, np.int32), lengths)
            if self._keep_first:
                slot_ids[reader] = np.repeat(id_array(ids), lengths)
            repeated = max(repeated, repeats)  # The other side repeats the same images.
        new = len(self._index) - mark if with_ids else by_position[0].slots if by_position else 0

        leader = next((reader for reader in with_ids if reader.per_image), None)
        for reader in by_position:
            if leader is None and with_ids:
                raise reader.batch.error("image_ids must be given, since the other side has one per row")
            indices[reader] = np.arange(mark, mark + new, dtype=np.int32) if leader is None else indices[leader]
            if reader.slots != len(indices[reader]):
                raise reader.batch.error(
                    f"there are {reader.slots} images, but {len(indices[reader])} on the other side"
                )
        targets = readers[1]
        if slot_ids and targets.slots:
            self._compare_labels(targets, slot_ids.get(targets, slot_ids.get(leader or targets)), indices[targets])
        nothing = np.empty(0, np.int32)
        return Claim([self._backend.upload(indices.get(each, nothing)) for each in readers], mark + new, new, repeated)

    def _read_ids(self, reader: BatchReader, known: list[Id]) -> tuple[NDArray[np.intp], list[Id]]:
        """The first slot of each run of equal ids, and its id: in the spelling of `known`, where that has it."""
        assert reader.image_ids is not None
        given = self._backend.to_host(reader.image_ids, "image_ids")
        starts = np.arange(len(given))
        if not reader.per_image:
            starts = np.flatnonzero(np.concatenate([[True], given[1:] != given[:-1]]))
        if given.dtype.kind == "f" and (rounded := np.abs(given) >= exact_below(reader.image_ids.dtype)).any():
            raise reader.fault("UNKNOWN_IMAGE", int(rounded.argmax()))
        ids = []
        for slot, value in zip(starts.tolist(), given[starts].tolist(), strict=True):
            try:
                ids.append(plain_id(value))
            except TypeError:
                raise reader.batch.error(f"image_ids[{slot}] is {value!r}; it must be an integer or text") from None
        if ids == known or (reader.is_ground_truth and not known):
            return starts, ids
        listed = Ids(known)
        example = next(itertools.chain(known, self._index), None)
        places = zip(ids, listed.places(ids), strict=True)
        return starts, [listed.values[place] if place >= 0 else _spelled_like(example, id) for id, place in places]

    def _index_images(
        self, reader: BatchReader, starts: NDArray[np.intp], ids: list[Id], mark: int
    ) -> tuple[list[int], int]:
        """The index for each id, or -1 if it is left out; and how many are left out as repeats."""
        indices = []
        in_batch = set()
        repeats = 0
        for run, id in enumerate(ids):
            if self._wanted is not None and self._wanted.position(id) < 0:
                indices.append(-1)
            elif self._index.get(id, mark) < mark or (reader.per_image and id in in_batch):
                if not self._keep_first:
                    raise reader.fault("REPEATED_IMAGE", int(starts[run]))
                repeats += reader.per_image or id not in in_batch
                indices.append(-1)
            else:
                indices.append(self._index.setdefault(id, len(self._index)))
            in_batch.add(id)
        return indices, repeats

    def _compare_labels(self, targets: BatchReader, slot_ids: Any, slot_images: NDArray[np.int32]) -> None:
        """Refuses to drop an image as a repeat if its ground truth has other labels than the first copy's."""
        slots, labels = self._read_labels(targets)
        ids = slot_ids.tolist()
        # A flat batch has a slot for each row, and so only one copy of an image.
        copy_of = list(range(len(ids))) if targets.per_image else ids
        copies = collections.defaultdict(list)
        for slot, label in zip(slots[slots >= 0].tolist(), labels[slots >= 0].tolist(), strict=True):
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

    def release_if_faulty(self, readers: Sequence[BatchReader], claim: Claim, allow_non_finite: bool) -> None:
        """The host keeps these claims, so a bad batch's last until it is settled; see `keeping`."""

    def keeping(self, is_kept: NDArray[np.bool_]) -> ArrivingImages:
        """A new register of some of the first images, numbered afresh."""
        kept = copy.copy(self)
        kept._index = dict(zip(itertools.compress(self._index, is_kept.tolist()), itertools.count()))
        return kept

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
