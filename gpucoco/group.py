"""Several evaluators that take the same batches: what the torch classes and the integrations stand on."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import pathlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import xxhash

from gpucoco import Cells, Summary, distributed, pickling
from gpucoco.analyses import cells_in_order
from gpucoco.atomic import Change, assignment, publish
from gpucoco.backend import backend_for
from gpucoco.backend.arrays import host_array
from gpucoco.compat.inputs import new_evaluator, unlisted_findings
from gpucoco.data import padding
from gpucoco.data.batches import Detections, Targets, as_array
from gpucoco.data.dataset import Dataset
from gpucoco.data.ids import Id, Ids, plain_ids
from gpucoco.data.reach import B, within_reach
from gpucoco.errors import InvalidAnnotation, InvalidConfig, WarnOnce
from gpucoco.evaluator import StreamingEvaluator
from gpucoco.instances.match import Captions
from gpucoco.params import Params, names_by_label

ClassNames = Mapping[Any, str] | Sequence[str]
FileNames = Mapping[Any, str | os.PathLike[str]] | Sequence[str | os.PathLike[str]]


class Image(NamedTuple):
    id: Id | None = None
    gt_hash: int = 0
    withdrawn: bool = False  # A metric that gpucoco 0.1.0 pickled may hold images of an update that failed.
    file: str | None = None


class Names(NamedTuple):
    """What tells a batch's images from others. Its tensors are kept, and are read only when a result is asked for."""

    ids: torch.Tensor | Sequence[Id | None] = ()
    gt_counts: Sequence[int] = ()
    gt_rows: torch.Tensor | None = None  # [G, any]: numbers that describe each GT, image after image
    files: Sequence[str | None] = ()  # paths or file names. Either these or the `ids` may be left out.


_NO_NAMES = Names()


@pickling.public("gpucoco.group")
class EvaluatorGroup:
    """One epoch's evaluators by name. All hold the same images at the same positions: by rank, then by arrival."""

    def __init__(
        self, evaluators: dict[str, StreamingEvaluator], warn_once: WarnOnce, ranks: Iterable[Iterable[Any]] = ((),)
    ) -> None:
        self.evaluators = evaluators
        self.warn_through(warn_once)
        self._options = next(iter(evaluators.values())).options
        self._ranks = [[Image(*image) for image in own] for own in ranks]
        self._batches_read = 0
        self._unread: list[tuple[Names, torch.Tensor | None]] = []  # A deferred batch comes with its labels.

    @classmethod
    def start(
        cls, dataset: Dataset | None, params: Mapping[str, Params], warn_once: WarnOnce, **options: Any
    ) -> EvaluatorGroup:
        """The `options` are those of `StreamingEvaluator`. A training goes on after a NaN, as a false positive."""
        options["non_finite"] = "false_positive"
        make: Any = StreamingEvaluator if dataset is None else new_evaluator
        return cls({name: make(dataset, each, **options) for name, each in params.items()}, warn_once)

    def warn_through(self, warn_once: WarnOnce) -> None:
        self.warn_once = warn_once
        for evaluator in self.evaluators.values():
            evaluator._warn_once = warn_once

    def __getstate__(self) -> dict[str, Any]:
        self.check()
        return {"evaluators": self.evaluators, "ranks": [list(map(tuple, own)) for own in self._read()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        EvaluatorGroup.__init__(self, warn_once=WarnOnce(), **state)

    def within_reach(self, batch: B) -> B:
        """The batch, or its one copy on the host, which serves every evaluator."""
        return within_reach(batch, self._options["device"], self.warn_once)[0]

    def update(
        self,
        *sides: Detections | Targets,
        names: Names = _NO_NAMES,
        adapt: Callable[[str, Any], Any] = lambda name, side: side,
        also: Iterable[Change] = (),
    ) -> None:
        """After any error, Ctrl-C included, every evaluator has the batch and `also` is done, or none of that.

        `adapt` makes of each side what the evaluator of that name is given.
        """
        if len(self.evaluators) > 1:  # They share one copy.
            sides = tuple(map(self.within_reach, sides))
        prepared = [each._prepare_update(*(adapt(name, s) for s in sides)) for name, each in self.evaluators.items()]
        kept_labels = None
        if self._options["unknown_categories"] == "ignore" and "unlisted" not in self.warn_once.given:
            labels = as_array(sides[0].category_ids, "labels")
            if min(each.report.n_detections_accepted for each in prepared) < len(labels):
                self._warn_of_unlisted(torch.as_tensor(labels))
            elif self._options["checks"] == "deferred" and len(labels):
                kept_labels = torch.as_tensor(labels).clone()  # The caller may overwrite its own.
        logged = functools.partial(self._unread.append, (names, kept_labels))
        publish(*(each.change for each in prepared), logged, *also)

    def _warn_of_unlisted(self, labels: torch.Tensor) -> None:
        dataset, label_map = next(iter(self.evaluators.values())).dataset, self._options["label_map"]
        assert dataset is not None
        given = torch.unique(labels).tolist()
        position = dataset.categories.position
        unlisted = [label for label in given if position(label if label_map is None else label_map.get(label)) < 0]
        self.warn_once(unlisted_findings(unlisted))

    def check(self) -> None:
        """Waits for the deferred batches, and raises the errors of the bad ones, once.

        A batch that is bad for only some evaluators stays in the others, so its error is raised at every call.
        """
        errors = []
        for evaluator in self.evaluators.values():
            try:
                evaluator.check()
            except InvalidAnnotation as error:
                errors.append(error)
        if len({each.batches_left_out for each in self.evaluators.values()}) > 1:
            faults = {fault for each in self.evaluators.values() for _, fault in each._settled().totals.left_out}
            raise InvalidAnnotation(
                f"{min(faults)}. Another IoU type has already taken that deferred batch, so start this evaluation again"
            )
        if errors:
            raise errors[0]

    def _read(self) -> list[list[Image]]:
        """Each rank's images, without those of the deferred batches that were bad."""
        if not self._unread:
            return self._ranks
        left_out = {number for each in self.evaluators.values() for number in each.batches_left_out}
        sound = [batch for number, batch in enumerate(self._unread, self._batches_read) if number not in left_out]
        copies = iter(_all_on_host([part for names, labels in sound for part in (names.ids, names.gt_rows, labels)]))
        images: list[Image] = []
        all_labels = []
        for (names, _), ids, gt_rows, labels in zip(sound, copies, copies, copies, strict=True):
            images += _images(names._replace(ids=ids, gt_rows=gt_rows))
            all_labels += [] if labels is None else [labels]
        if all_labels:
            self._warn_of_unlisted(torch.cat(all_labels))
        counted = assignment(self, "_batches_read", self._batches_read + len(self._unread))
        publish(counted, functools.partial(self._ranks[-1].extend, images), functools.partial(self._unread.clear))
        return self._ranks

    def image_ids(self) -> list[Any]:
        """The id of each image that was named, repeats included. It waits, but raises nothing for a bad batch."""
        return [image.id for own in self._read() for image in own]

    def file_names(self) -> list[str | None]:
        """The file of each image that was named, as it was given."""
        return [image.file for own in self._read() for image in own]

    def _kept(self) -> list[list[tuple[int, Image]]]:
        """Each rank's images, with their positions."""
        self.check()
        positions = itertools.count()
        return [
            [(position, image) for image, position in zip(own, positions, strict=False) if not image.withdrawn]
            for own in self._read()
        ]

    def images_in_turns(self, turn: int = 1) -> dict[Id, int]:
        """{number: position} of every image, whatever its id, with the ranks taking turns of so many images."""
        numbered = [(n // turn, position) for own in self._kept() for n, (position, _) in enumerate(own)]
        return dict(enumerate(position for _, position in sorted(numbered)))

    def scored_images(self) -> dict[Id, int]:
        """{name: position} of the images that count, in the order that breaks ties between equal scores.

        A loader's ids may be a constant, a position in the batch, or unique only within one of several datasets. If
        every image has one and padding explains all repeats, each id's first image counts, in order of id. Otherwise
        every image counts, and the ranks take turns as in torchmetrics.
        """
        kept = self._kept()
        in_turns = [entry for turn in itertools.zip_longest(*kept) for entry in turn if entry is not None]
        first: dict[Any, int] = {image.id: position for position, image in reversed(in_turns)}
        if None not in first and padding.only_evens_out([[image for _, image in own] for own in kept]):
            return {id: first[id] for id in Ids(first).values}
        return {number: position for number, (position, _) in enumerate(in_turns)}

    def gather(self, process_group: Any = None, *, in_turns: bool = True) -> EvaluatorGroup:
        """A new group with every rank's images, or this one if there is no other rank. Every rank must call it.

        Without `in_turns` the images count as one rank's, rank after rank.
        """
        if distributed.is_alone(process_group):
            return self
        with distributed.fail_together(process_group):
            self.check()
        evaluators = {name: distributed.gather(each, process_group) for name, each in self.evaluators.items()}
        ranks = distributed.exchange_json(list(itertools.chain(*self._read())), process_group)
        return EvaluatorGroup(evaluators, self.warn_once, ranks if in_turns else [itertools.chain(*ranks)])

    def analyses(
        self,
        name: str,
        images: Iterable[int] | Literal["submitted"] | None = None,
        *,
        class_names: ClassNames | None = None,
        file_names: FileNames | None = None,
        image_folder: str | None = None,
    ) -> Cells:
        """One evaluator's matches, with their names. `file_names` are by image id, and add to those of the batches.

        Without a dataset, `images` has the positions of those that count, in the order that breaks ties. Each image is
        called by its id if all differ, or else by its file if all differ, or else by its number in that order. Absolute
        paths lose the folder that they share, so that a copy of the images elsewhere has the same names.
        """
        self.check()
        evaluator = self.evaluators[name]
        given = list(itertools.chain(*self._read()))
        if evaluator.dataset is None and images != "submitted":
            positions: Any = range(len(given)) if images is None else list(images)
            given = [given[position] for position in positions]
        by_id = _files_by_id(file_names)
        files = [image.file or by_id.get(n if image.id is None else image.id) for n, image in enumerate(given)]
        shared_folder, files = _below_shared_folder(files)
        ids: Any = [image.id for image in given]
        if evaluator.dataset is None:
            ids = next(each for each in (ids, files, range(len(given))) if len(set(each) - {None}) == len(given))
        named = {id: file for id, file in zip(ids, files, strict=True) if file}
        captions = Captions(
            {} if class_names is None else names_by_label(class_names), named, shared_folder or image_folder
        )
        with evaluator._open_matches("submitted" if images == "submitted" else None) as matches:
            matches = dataclasses.replace(matches, captions=captions)
            if evaluator.dataset is None and images != "submitted" and given:
                return cells_in_order(matches, dict(zip(ids, positions, strict=True)))
            return Cells(matches, evaluator._state.images.given(evaluator._state.image_mark))

    def summaries(self, names: Iterable[str], image_ids: Iterable[Id] | None = None) -> dict[str, Summary]:
        """For the end of a validation: they hold nothing on the device, and the scratch memory goes back."""
        summaries = {name: self.evaluators[name].snapshot(image_ids=image_ids) for name in names}
        for summary in summaries.values():
            summary._leave_device()
        self.release_scratch()
        return summaries

    def release_scratch(self) -> None:
        """Training goes on after a validation, and torch cannot take back what gpucoco's pool has cached."""
        for device in {evaluator.device for evaluator in self.evaluators.values()}:
            backend_for(device).release_memory()


def _images(names: Names) -> list[Image]:
    ids = names.ids
    if isinstance(ids, torch.Tensor):
        ids = [int(id) if id % 1 == 0 else None for id in ids.tolist()]
    hashes = []
    if names.gt_rows is not None:
        rows = host_array(names.gt_rows, "targets").astype(float)
        runs = itertools.pairwise([0, *itertools.accumulate(names.gt_counts)])
        hashes = [xxhash.xxh3_64_intdigest(rows[start:end].tobytes()) for start, end in runs]
    described = itertools.zip_longest(ids, hashes, names.files)
    return [Image(id, gt_hash or 0, file=file) for id, gt_hash, file in described]


def _files_by_id(file_names: FileNames | None) -> dict[Id, str]:
    if file_names is None:
        return {}
    try:
        if isinstance(file_names, str):
            raise TypeError
        by_id = file_names if isinstance(file_names, Mapping) else dict(enumerate(file_names))
        return dict(zip(plain_ids(by_id), [os.fspath(file) for file in by_id.values()], strict=True))
    except TypeError:
        raise InvalidConfig(
            f"file_names must be {{image id: path}}, or a list that ids index, not {file_names!r:.200}"
        ) from None


def _below_shared_folder(files: list[str | None]) -> tuple[str | None, list[str | None]]:
    """The deepest folder that holds all these files, and their paths from there. Relative paths stay as they are."""
    paths = [pathlib.PurePath(file) for file in files if file]
    if len({path.anchor for path in paths}) != 1 or not paths[0].is_absolute():
        return None, files
    folder = os.path.commonpath({path.parent for path in paths})
    return folder, [file and pathlib.PurePath(file).relative_to(folder).as_posix() for file in files]


def _all_on_host(values: list[Any]) -> list[Any]:
    """Moves the tensors in this list. Those of one device and dtype are copied together, which takes a single wait."""
    alike = collections.defaultdict(list)
    for position, value in enumerate(values):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            alike[value.device, value.dtype].append(position)
    for positions in alike.values():
        flat = [values[position].reshape(-1) for position in positions]
        parts = torch.split(torch.cat(flat).cpu(), [part.numel() for part in flat])
        for position, part in zip(positions, parts, strict=True):
            values[position] = part.reshape(values[position].shape)
    return values


class WarnOncePerTraining(WarnOnce):
    """For evaluators that a training loop makes anew each epoch. Those of one `dataset` tell of a copy only once."""

    _told: ClassVar[weakref.WeakValueDictionary[int, object]] = weakref.WeakValueDictionary()

    def __init__(self, dataset: object) -> None:
        super().__init__()
        self._dataset = dataset

    def __call__(self, findings: Iterable[tuple[str, str]]) -> None:
        if id(self._dataset) in self._told:
            self.given.add("unreachable")
        super().__call__(findings)
        if "unreachable" in self.given:
            with contextlib.suppress(TypeError):  # A path or a plain dict has no weak reference.
                self._told[id(self._dataset)] = self._dataset
