"""Scores label maps that are PNG files: two folders paired by name, or COCO's panoptic JSON with its folders."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.backend.cpu import thread_count
from gpucoco.data.ids import Id, Ids, plain_id
from gpucoco.data.names import safe_text
from gpucoco.errors import InvalidAnnotation, InvalidConfig, warn
from gpucoco.io.folders import Folder
from gpucoco.io.sources import opened
from gpucoco.label_maps.panoptic import PanopticEvaluator, PanopticSummary
from gpucoco.label_maps.segments import Segments
from gpucoco.label_maps.semantic import SemanticEvaluator, SemanticSummary
from gpucoco.profiling import report_progress, stage

if TYPE_CHECKING:
    from PIL import Image

StrPath = str | os.PathLike[str]
Pixels = NDArray[Any]

MOST_FILE_PIXELS = 1 << 28  # 16,384 x 16,384
_BATCH_IMAGES = 32
_BATCH_PIXELS = 1 << 23  # A batch ends once it has so many.
_DECODING_PIXELS = 1 << 27  # No further file is begun while so many are being decoded.


def _open(path: Path) -> Image.Image:
    """Reads only the header. `Image.open` would refuse an aerial image for its many pixels."""
    from PIL import PngImagePlugin  # `import gpucoco` does not load Pillow.

    try:
        image = PngImagePlugin.PngImageFile(path)
    except (OSError, SyntaxError, ValueError) as error:
        if getattr(error, "filename", None):  # The system's own error names the file.
            raise
        raise InvalidAnnotation(f"{path}: it is no readable PNG ({error}). Save label maps as PNG") from None
    if image.width * image.height > MOST_FILE_PIXELS:
        image.close()
        raise InvalidAnnotation(f"{path}: it has over {MOST_FILE_PIXELS:,} pixels; cut it into tiles")
    if len(image.getbands()) > 1 and any(";16" in str(tile[3]) for tile in image.tile):  # Pillow drops the low bytes.
        image.close()
        raise InvalidAnnotation(f"{path}: it has several channels of 16 bits. Save it with one, or with 8 bits in each")
    return image


def _labels(image: Image.Image) -> Pixels:
    """Grey levels, or a palette's indices."""
    pixels = np.asarray(image)
    if pixels.ndim == 2:
        return pixels
    if image.mode != "LA" and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise ValueError("it has colours, which name no classes. Save each pixel's class as its grey level or index")
    levels = np.ascontiguousarray(pixels[..., 0])
    if image.mode.endswith("A") and not np.ptp(levels) and np.ptp(pixels[..., -1]):
        raise ValueError("only its transparency varies. Save each pixel's class as its grey level or index")
    return levels


def _has_labels_for_colours(image: Image.Image, highest: int, ignored: int | None) -> bool:
    """Whether a palette looks as if an optimiser made it of a grey label map. Black and white prove nothing."""
    if image.mode != "P":
        return False
    colours = np.array(image.getpalette(), np.int64).reshape(-1, 3)
    levels = colours[:, 0]
    are_labels = (colours == colours[:, :1]).all() and ((levels <= highest) | (levels == ignored)).all()
    return bool(are_labels and ((levels != np.arange(len(levels))) & (levels > 0) & (levels < 255)).any())


def _ids(image: Image.Image) -> Pixels:
    """Colours, in whatever way they are stored. A 16-bit grey level is an id."""
    if image.mode.startswith("I"):
        return np.asarray(image)
    padded = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "RGBX")  # as Pillow holds them
    return np.frombuffer(padded, np.uint8).reshape(image.height, image.width, 4)[..., :3]


def _decoded(
    images: Sequence[Image.Image], paths: Sequence[Path], read: Callable[[Image.Image], Pixels]
) -> list[Pixels]:
    maps = []
    with images[0], images[1]:
        for image, path in zip(images, paths, strict=True):
            try:
                maps.append(read(image))
            except (OSError, SyntaxError, ValueError) as error:
                raise InvalidAnnotation(f"{path}: {error}") from None
    return maps


def _each_decoded(paths: Sequence[tuple[Path, Path]], read: Callable[[Image.Image], Pixels]) -> Iterator[list[Pixels]]:
    """Each pair's pixels, in order. Pillow decodes without holding the interpreter, so threads share the work."""
    threads = thread_count()
    running: collections.deque[tuple[Future[list[Pixels]], int]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for pair in paths:
            while len(running) > min(4 * threads, 64) or sum(pixels for _, pixels in running) > _DECODING_PIXELS:
                yield running.popleft()[0].result()
            with ExitStack() as opened_first:
                images = [opened_first.enter_context(_open(path)) for path in pair]
                opened_first.pop_all()  # Now they are for `_decoded` to close.
            running.append((pool.submit(_decoded, images, pair, read), sum(i.width * i.height for i in images)))
        while running:
            yield running.popleft()[0].result()


@stage("read label maps")
def _feed(
    paths: Sequence[tuple[Path, Path]],
    read: Callable[[Image.Image], Pixels],
    update: Callable[[slice, Sequence[Pixels], Sequence[Pixels]], None],
) -> None:
    """`paths` has each prediction and its target. `update` takes which of them a batch has, and its two sides."""
    batch: list[list[Pixels]] = []
    for done, pair in enumerate(_each_decoded(paths, read), 1):
        batch.append(pair)
        if done == len(paths) or len(batch) == _BATCH_IMAGES or sum(own.size for own, _ in batch) >= _BATCH_PIXELS:
            predictions, targets = zip(*batch, strict=True)
            update(slice(done - len(batch), done), predictions, targets)
            batch = []
        report_progress(done, len(paths))


def _pngs(folder: Path) -> dict[str, Path]:
    """By their path within the folder, without the suffix."""
    top = Folder(os.fspath(folder))
    found = {name: Path(path) for name, path in top.all_files("png").items()}
    files = (Path(path) for each in top.tree for paths in each.by_suffix.values() for path in paths.values())
    others = [
        path
        for path in files
        if path.suffix.lower() != ".png" and path.name.lower() not in ("thumbs.db", "desktop.ini")
    ]
    if not found:
        raise InvalidAnnotation(f"{folder}: it has no PNG files. Save each image's label map as one")
    if others:
        warn(f"{folder}: {len(others):,} file(s) are not read, since they are no PNGs, such as {others[0].name!r}")
    return found


def evaluate_semantic(ground_truth: StrPath, predictions: StrPath, num_classes: int, **options: Any) -> SemanticSummary:
    """Score two folders of PNG files. `num_classes` and the `options` are those of `SemanticEvaluator`.

    Args:
        ground_truth: A folder with a grey or palette PNG for each image. A pixel's level or index is its label.
        predictions: A folder with files of the same names. An image's id is its path in there, without the suffix.
    """
    evaluator = SemanticEvaluator(num_classes, **options)
    true, predicted = _pngs(Path(ground_truth)), _pngs(Path(predictions))
    for own, others, folder in ((true, predicted, predictions), (predicted, true, ground_truth)):
        if alone := sorted(own.keys() - others.keys()):
            more = f", nor have {len(alone) - 1:,} more" * (len(alone) > 1)
            raise InvalidAnnotation(f"{own[alone[0]]} has no file of its name in {os.fspath(folder)}{more}")
    names = sorted(true)
    paths = [(predicted[name], true[name]) for name in names]
    ids = [*map(safe_text, names)]
    settings = evaluator.settings
    highest = settings["num_classes"] - 1 + settings["reduce_zero_label"]
    doubtful: list[str] = []

    def read(image: Image.Image) -> Pixels:
        labels = _labels(image)
        if _has_labels_for_colours(image, highest, settings["ignore_label"]):
            doubtful.append(str(getattr(image, "filename", "")))
        return labels

    _feed(paths, read, lambda batch, *sides: evaluator.update(*sides, image_ids=ids[batch]))
    if doubtful:
        warn(
            f"{len(doubtful):,} file(s), such as {min(doubtful)}, are read by index, but their palettes' grey levels "
            "could be labels too. If a PNG optimiser made those palettes, save the maps as grey again"
        )
    fields: dict[Id, Any] = {
        id: {"file_name": id + path.suffix, "folder": id.rpartition("/")[0] or "."}
        for id, (_, path) in zip(ids, paths, strict=True)
    }
    return replace(evaluator.finalize(), image_fields=fields)


def _read_panoptic(path: StrPath) -> tuple[Mapping[str, Any], dict[Id, Mapping[str, Any]]]:
    """The document, and its annotations by image id."""
    with opened(os.fspath(path), "") as (source, name):
        document = source.document() if source.opening == b"{" else {}
    if not isinstance(document.get("annotations"), list):
        raise InvalidAnnotation(f'{name}: it must be COCO\'s panoptic JSON, an object with a list of "annotations"')
    by_id: dict[Id, Mapping[str, Any]] = {}
    for number, annotation in enumerate(document["annotations"]):
        try:
            id = plain_id(annotation["image_id"])
            is_whole = isinstance(annotation["file_name"], str) and isinstance(annotation["segments_info"], list)
        except (LookupError, TypeError):
            is_whole = False
        if not is_whole:
            raise InvalidAnnotation(
                f"{name}: annotation {number} must have an image_id, a file_name and segments_info, as in COCO's "
                "panoptic format"
            )
        if by_id.setdefault(id, annotation) is not annotation:
            raise InvalidAnnotation(f"{name}: image {id!r} has two annotations; remove one")
    return document, by_id


def _folder_of(path: StrPath, given: StrPath | None) -> Path:
    folder = Path(os.fspath(path).removesuffix(".gz")).with_suffix("") if given is None else Path(given)
    if not folder.is_dir():
        raise InvalidAnnotation(
            f"{os.fspath(path)}: its PNGs must be in {folder}, which is no folder. Say where they are"
        )
    return folder


def evaluate_panoptic(
    ground_truth: StrPath,
    predictions: StrPath,
    *,
    gt_folder: StrPath | None = None,
    dt_folder: StrPath | None = None,
    **options: Any,
) -> PanopticSummary:
    """Score files in COCO's panoptic format. The `options` are those of `PanopticEvaluator`.

    Args:
        ground_truth: The JSON with the categories and the true segments. Its images are scored, in its order.
        predictions: The JSON with the predicted segments.
        gt_folder: The folder of the ground truth's PNGs. Default: its JSON's path without the suffix.
        dt_folder: The same for the predictions.
    """
    PanopticEvaluator({0: True}, **options)  # A wrong option is refused before any file is read.
    document, true = _read_panoptic(ground_truth)
    try:
        evaluator = PanopticEvaluator(document.get("categories") or (), **options)
    except InvalidConfig as error:
        raise InvalidAnnotation(f"{os.fspath(ground_truth)}: {error}") from None
    _, predicted = _read_panoptic(predictions)
    ids = list(true)
    places = Ids(predicted, keep_order=True).places(ids)
    if missing := [id for id, place in zip(ids, places, strict=True) if place < 0]:
        raise InvalidAnnotation(
            f"{os.fspath(predictions)}: it lacks {len(missing):,} of the ground truth's images, such as {missing[0]!r}"
        )
    if (surplus := len(predicted) - len(ids)) > 0:
        warn(f"{os.fspath(predictions)}: {surplus:,} image(s) are not scored, since the ground truth lacks them")
    found = list(predicted.values())
    sides = [found[place] for place in places], list(true.values())
    folders = _folder_of(predictions, dt_folder), _folder_of(ground_truth, gt_folder)
    paths = [
        (folders[0] / own["file_name"], folders[1] / other["file_name"]) for own, other in zip(*sides, strict=True)
    ]

    def update(batch: slice, *maps: Sequence[Pixels]) -> None:
        info = ([annotation["segments_info"] for annotation in side[batch]] for side in sides)
        evaluator.update(*map(Segments, maps, info), image_ids=ids[batch])

    _feed(paths, _ids, update)
    return replace(evaluator.finalize(), image_fields=_image_fields(document, true))


def _image_fields(document: Mapping[str, Any], annotations: Mapping[Id, Mapping[str, Any]]) -> dict[Id, Any]:
    """Each scored image's entry in "images". Scoring needs none, so without one an image has its PNG's name."""
    fields = {id: {"file_name": annotation["file_name"]} for id, annotation in annotations.items()}
    ids, images = Ids(annotations, keep_order=True), document.get("images")
    for image in images if isinstance(images, list) else ():
        if isinstance(image, Mapping) and (place := ids.position(image.get("id"))) >= 0:
            fields[ids.values[place]].update(image)
    return fields
