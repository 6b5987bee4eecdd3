"""What the evaluators of semantic and panoptic segmentation have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from gpucoco import pickling
from gpucoco.backend import Device
from gpucoco.backend.arrays import copied_to_host, device_of
from gpucoco.data.batches import ArrayLike
from gpucoco.data.ids import Id
from gpucoco.errors import InvalidAnnotation, InvalidConfig, option
from gpucoco.label_maps.analyses import MapAnalyses
from gpucoco.label_maps.maps import MapBatch
from gpucoco.label_maps.summary import MapSummary
from gpucoco.state.budget import MemoryBudget
from gpucoco.state.evaluator import Evaluator, backend_to_start_on, in_turn

if TYPE_CHECKING:
    from typing_extensions import Self

S = TypeVar("S", bound=MapSummary)


def check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        allowed = " or ".join(f'"{choice}"' for choice in choices)
        raise InvalidConfig(f"{option(name)} is {value!r}; it must be {allowed}")


class MapEvaluator(Evaluator, MapAnalyses, Generic[S]):
    """The methods that `SemanticEvaluator` and `PanopticEvaluator` share."""

    _summary_class: type[S]

    def _set_up(
        self, settings: dict[str, Any], device: Device, budget: MemoryBudget | None, duplicates: str, checks: str
    ) -> None:
        check_choice("duplicates", duplicates, "error", "first")
        check_choice("checks", checks, "immediate", "deferred")
        self._settings = settings
        self._duplicates = duplicates
        self._start(device, budget, checks)
        if self._given_device != "auto":
            self._published = self._empty_state(backend_to_start_on(device))

    def _add(self, predictions: MapBatch, targets: MapBatch, image_ids: ArrayLike | None) -> None:
        images = len(targets.category_ids)  # type: ignore[arg-type]
        if (predicted := len(predictions.category_ids)) != images:  # type: ignore[arg-type]
            raise InvalidAnnotation(f"there are {predicted} predictions, but {images} targets")
        if image_ids is not None:
            ids = _id_list(image_ids)
            if len(ids) != images:
                raise InvalidAnnotation(f"there are {len(ids)} image_ids, but {images} images")
            predictions.names = targets.names = targets.image_ids = ids
        batches, device = self._within_reach([predictions, targets], "predictions")
        before = self._state_on(device)
        if images:
            _, after = self._accept(before, batches)
            self._warn_if_near_budget(after)
            self._published = after  # Until this line the evaluator has none of the batch.

    @in_turn
    def snapshot(self, *, image_ids: Iterable[Id] | None = None) -> S:
        """Score what has been given so far, or only these `image_ids`, in their order."""
        self.check()
        state = self._stored()
        with state.manager.backend.active():
            contents = state.manager.export(state)
        state.manager.backend.release_scratch()
        counts = {name: column.copy() for name, column in contents.tables["counts"].items()}
        summary = self._summary_class(
            self._settings,
            contents.image_ids or range(len(contents.images)),
            {"image": np.repeat(contents.images, contents.counts["counts"]), **counts},
            contents.tables["images"]["fingerprint"].copy(),
        )
        self._warn_once(self._likely_mistakes(summary))
        return summary if image_ids is None else summary.on_images(image_ids)

    def _likely_mistakes(self, summary: S) -> Iterable[tuple[str, str]]:
        """Each one's kind, and its warning."""
        return ()

    def _summary(self) -> S:
        return self.snapshot()

    @in_turn
    def finalize(self, *, image_ids: Iterable[Id] | None = None) -> S:
        """`snapshot`, and then give the memory back. Only `reset` makes the evaluator usable again."""
        summary = self.snapshot(image_ids=image_ids)
        self._clear(finalized=True)
        return summary

    @classmethod
    def from_partials(
        cls, partials: Iterable[bytes | memoryview], /, *arguments: Any, only_padding: bool = False, **options: Any
    ) -> Self:
        """A live evaluator equal to one that was given everything in the `partials`, lowest rank first.

        The `arguments` and `options` are the constructor's. With `only_padding`, `duplicates="first"` refuses repeats
        that a sampler's padding cannot explain.
        """
        merged = cls(*arguments, **options)
        merged._load(partials, only_padding)
        merged._warn_if_near_budget(merged._state)
        return merged

    def _merged(self, partials: Sequence[bytes | memoryview], options: dict[str, Any]) -> Self:
        return self.from_partials(partials, only_padding=True, **self._settings, **options)

    def _load(self, partials: Iterable[bytes | memoryview], only_padding: bool = False) -> None:
        manager = self._state.manager
        with manager.backend.active():
            self._published = manager.from_partials(partials, only_padding=only_padding)

    @in_turn
    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint may be loaded on another GPU or on none, so the copy takes the device of its next batch."""
        saved = {
            "settings": self._settings,
            "options": {**self.options, "device": "cpu" if self._given_device == "cpu" else "auto"},
            "partial": None if self._state.finalized else self.snapshot_to_partial(),
            "rank_id": self._rank_id,
        }
        return pickling.versioned(saved)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        pickling.pop_version(saved)
        self._set_up(saved["settings"], **saved["options"])
        self._rank_id = saved["rank_id"]
        if saved["partial"] is None:
            self._published = self._state._replace(finalized=True)
        else:
            self._load([saved["partial"]])

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments that say what is scored."""
        return dict(self._settings)

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's other arguments."""
        return super().options | {"duplicates": self._duplicates}

    @property
    def images_seen(self) -> int:
        """How many images are held."""
        return self._settled().totals.images

    def __repr__(self) -> str:
        state = "finalized" if self._state.finalized else f"{self.images_seen:,} images"
        return f"{type(self).__name__}(on {self.device}: {state})"


def _id_list(image_ids: Any) -> list[Any]:
    if isinstance(image_ids, str) or not hasattr(image_ids, "__len__"):
        raise InvalidAnnotation(f"image_ids is {image_ids!r}; it must be a list with an id for each image")
    ids = image_ids if device_of(image_ids, "image_ids") == "cpu" else copied_to_host(image_ids, "image_ids")
    return [id.item() if hasattr(id, "item") else id for id in (ids.tolist() if hasattr(ids, "tolist") else ids)]
