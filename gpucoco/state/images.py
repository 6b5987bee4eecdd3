"""Which images have been given. An update claims its images first, and commits or rolls back at its end."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend import Array, Backend
from gpucoco.data.ids import Id, Ids, id_array, plain_id
from gpucoco.errors import InvalidAnnotation
from gpucoco.pipeline.intake import Intake, Status, exact_ids
from gpucoco.pipeline.plan import Plan

_UNCLAIMED = np.iinfo(np.uint64).max


class ListedImages:
    """The images of a dataset. Claims are kept on the device, so that ids need not leave it."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        self._backend, self._lookup = backend, plan.image_lookup(backend)
        self._keep_first = plan.duplicates == "first"
        self.count = len(plan.images or ())
        self._owner = backend.upload(np.full(self.count, _UNCLAIMED))
        self._last_batch = backend.zeros(self.count, np.uint64)
        self._first_ticket, self._tickets = 1, 0

    def arrays(self) -> Iterator[tuple[str, Array]]:
        yield from (("owner", self._owner), ("last_batch", self._last_batch))

    @property
    def _claims(self) -> tuple[Array, Array, int]:
        return self._owner, self._last_batch, self._first_ticket

    def claim(self, intakes: Sequence[Intake]) -> list[Array]:
        """Each slot's image index, or -1. Only the first intake has rows; another merely names images."""
        backend, claims = self._backend, self._claims
        slot_images: list[Array] = []
        for intake in intakes:
            slots, exclusive = intake.slots, intake.per_image and not slot_images
            if intake.image_ids is None:
                if slots:
                    raise intake.batch.error("image_ids must be given, to say which of the dataset's images these are")
                intake.image_ids = np.empty(0, np.int64)
            self._tickets = max(self._tickets, slots)
            slot_image = backend.empty(slots, np.int32)
            ids, images = intake.ids("image_ids", self._lookup)
            backend.launch(
                "claim_images", slots, ids, images, claims, exclusive, self._keep_first, slot_image, intake.status
            )
            if exclusive and self._keep_first:
                backend.launch("drop_later_copies", slots, claims, slot_image)
            slot_images.append(slot_image)
        return slot_images

    def commit(self, statuses: Sequence[Status]) -> tuple[int, int]:
        """Returns how many images were new, and how many were dropped as repeats."""
        self._close()
        new = repeated = 0
        for status in statuses:
            new, repeated = new + status.new_images, repeated + status.repeated_images
        return new, repeated

    def roll_back(self) -> None:
        if self._tickets:
            self._backend.launch("release_images", self.count, self._claims)
        self._close()

    def _close(self) -> None:
        self._first_ticket, self._tickets = self._first_ticket + self._tickets, 0

    def submitted(self) -> NDArray[np.int32]:
        return np.flatnonzero(self._backend.download(self._owner) != _UNCLAIMED).astype(np.int32)

    def restore(self, submitted: NDArray[np.int32], ids: None) -> None:
        owner = np.full(self.count, _UNCLAIMED)
        owner[submitted] = 0
        self._owner = self._backend.upload(owner)


class ArrivingImages:
    """Images that come with their own ground truth, numbered as they arrive. Their ids, if any, stay on the host."""

    def __init__(self, backend: Backend, plan: Plan) -> None:
        self._backend = backend
        self._keep_first = plan.duplicates == "first"
        self._wanted = None if plan.params.image_ids is None else Ids(plan.params.image_ids)
        self._index: dict[Id, int] = {}
        self._committed = 0
        self._new: dict[Id, int] = {}
        self._repeats = 0
        self.count = 0  # those claimed by the update in progress included

    def arrays(self) -> Iterator[tuple[str, Array]]:
        yield from ()

    @property
    def ids(self) -> list[Id] | None:
        """In order of arrival; None if the images have none."""
        return list(self._index) if self._index else None

    def claim(self, intakes: Sequence[Intake]) -> list[Array]:
        """Each slot's image index, or -1. An intake without ids lists the same images as the others, in order."""
        for intake in intakes:
            if intake.image_ids is None and not intake.per_image and intake.rows:
                raise intake.batch.error("flat columns need image_ids or counts, to say which image each row is in")
        with_ids = [intake for intake in intakes if intake.image_ids is not None and intake.slots]
        by_position = [intake for intake in intakes if intake.image_ids is None and intake.per_image]
        if (with_ids or any(intake.slots for intake in by_position)) and (
            bool(with_ids) != bool(self._index) if self._committed else self._wanted is not None and not with_ids
        ):
            raise InvalidAnnotation(
                "image_ids must be given in every batch or in none, and always with Params(image_ids)"
            )
        indices = {intake: self._index_slots(intake) for intake in with_ids}
        self.count += len(self._new)
        if by_position:
            shared = next((indices[intake] for intake in with_ids if intake.per_image), None)
            if shared is None and with_ids:
                raise by_position[0].batch.error("image_ids must be given, since the other side has one per row")
            if shared is None:
                shared = np.arange(self.count, self.count + by_position[0].slots, dtype=np.int32)
                self.count += len(shared)
            for intake in by_position:
                if intake.slots != len(shared):
                    raise intake.batch.error(f"there are {intake.slots} images, but {len(shared)} on the other side")
                indices[intake] = shared
        return [self._backend.upload(indices.get(intake, np.empty(0, np.int32))) for intake in intakes]

    def _index_slots(self, intake: Intake) -> NDArray[np.int32]:
        assert intake.image_ids is not None
        given = self._backend.to_host(intake.image_ids, "image_ids")
        starts = np.arange(len(given))
        if not intake.per_image:  # rows of one image mostly come together
            starts = np.flatnonzero(np.concatenate([[True], given[1:] != given[:-1]]))
        if given.dtype.kind == "f" and (rounded := np.abs(given) >= exact_ids(intake.image_ids.dtype)).any():
            raise intake.fault("UNKNOWN_IMAGE", int(rounded.argmax()))
        indices, in_batch, repeats = [], set(), 0
        for slot, value in zip(starts.tolist(), given[starts].tolist(), strict=True):
            try:
                id = plain_id(value)
            except TypeError:
                raise intake.batch.error(f"image_ids[{slot}] is {value!r}; it must be an integer or text") from None
            if self._wanted is not None and self._wanted.position(id) < 0:
                indices.append(-1)
            elif id in self._index or (intake.per_image and id in in_batch):
                if not self._keep_first:
                    raise intake.fault("REPEATED_IMAGE", slot)
                repeats += intake.per_image or id not in in_batch
                indices.append(-1)
            else:
                indices.append(self._new.setdefault(id, self._committed + len(self._new)))
            in_batch.add(id)
        self._repeats = max(self._repeats, repeats)  # the other side repeats the same images
        return np.repeat(np.array(indices, np.int32), np.diff(starts, append=len(given)))

    def commit(self, statuses: Sequence[Status]) -> tuple[int, int]:
        """Returns how many images were new, and how many were dropped as repeats."""
        counts = self.count - self._committed, self._repeats
        self._index |= self._new
        self._committed = self.count
        self.roll_back()
        return counts

    def roll_back(self) -> None:
        self.count, self._new, self._repeats = self._committed, {}, 0

    def submitted(self) -> NDArray[np.int32]:
        return np.arange(self.count, dtype=np.int32)

    def restore(self, submitted: NDArray[np.int32], ids: Sequence[Id] | None) -> None:
        self.count = self._committed = len(submitted)
        self._index = dict(zip(ids or (), itertools.count()))

    def in_id_order(self) -> tuple[Ids, NDArray[Any] | None]:
        """The images in the order that breaks ties, and each index's place there unless that is the index itself."""
        if not self._index:
            return Ids(range(self.count)), None
        images = Ids(self._index)
        return images, images.find(id_array(list(self._index)))
