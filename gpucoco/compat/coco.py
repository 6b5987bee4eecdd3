"""pycocotools' `COCO`."""

from __future__ import annotations

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucoco.compat import mask
from gpucoco.compat.sources import DICTS, AnnotationFile, Record, Results, WrongResults, array_records, unquoted
from gpucoco.errors import InvalidAnnotation
from gpucoco.io.output import replacing


def _several(values: Any) -> list[Any]:
    """A filter may be one value or many. None is no filter."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0:
        return [values.item() if hasattr(values, "item") else values]
    return values.tolist() if hasattr(values, "tolist") else list(values)  # type: ignore[call-overload,no-any-return]


def _where(records: list[Record], field: str, wanted: Any) -> list[Record]:
    """An empty filter keeps everything."""
    values = set(_several(wanted))
    return [record for record in records if record[field] in values] if values else records


def _announce_array(rows: NDArray[Any]) -> None:
    print(f"Converting ndarray to lists...\n{rows.shape}")
    if rows.ndim != 2 or rows.shape[1] != 7:
        raise WrongResults(f"results: the array has shape {list(rows.shape)}; it must be [N, 7]")
    for done in range(0, len(rows), 1_000_000):
        print(f"{done}/{len(rows)}")


def download_image(image: Record, folder: str | os.PathLike[str], name: str) -> None:
    """Fetches an image from its `coco_url`, unless the folder has it."""
    from urllib.request import urlopen

    folder = Path(folder).resolve()
    path = (folder / name).resolve()
    if path.exists():
        return
    if folder not in path.parents or not image["coco_url"].startswith(("http://", "https://")):
        raise InvalidAnnotation(
            f"image {image['id']!r}: file_name must lie within tarDir, and coco_url be http or https"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with urlopen(image["coco_url"], timeout=60) as response, replacing(path) as file:
        shutil.copyfileobj(response, file)


def _draw(coco: COCO, annotation: Record, with_box: bool) -> None:
    from matplotlib import colors, patches, pyplot

    axes = pyplot.gca()
    axes.set_autoscale_on(False)
    colour = f"C{len(axes.get_children()) % 10}"
    segmentation = annotation.get("segmentation")
    if isinstance(segmentation, list):
        for outline in segmentation:
            corners = np.reshape(outline, (-1, 2))
            axes.add_patch(patches.Polygon(corners, facecolor=(colour, 0.4), edgecolor=colour, linewidth=2))
    elif segmentation:
        axes.imshow(coco.annToMask(annotation)[..., None] * np.array(colors.to_rgba(colour, 0.5)))
    if annotation.get("keypoints") is not None:
        x, y, visibility = np.reshape(annotation["keypoints"], (-1, 3)).T
        for limb in np.array(coco.cats[annotation["category_id"]].get("skeleton", []), int) - 1:
            if (visibility[limb] > 0).all():
                axes.plot(x[limb], y[limb], color=colour, linewidth=3)
        shown = visibility > 0
        axes.scatter(x[shown], y[shown], color=colour, edgecolors=np.where(visibility[shown] > 1, colour, "black"))
    if with_box:
        left, top, width, height = annotation["bbox"]
        axes.add_patch(patches.Rectangle((left, top), width, height, fill=False, edgecolor=colour, linewidth=2))


class COCO:
    """pycocotools' `COCO`: annotations from a path or a dict, or results from `loadRes`.

    `dataset` and its indices are built when one of them is first read, and from then on they are what is evaluated.
    """

    dataset: Record
    anns: dict[Any, Record]
    imgs: dict[Any, Record]
    cats: dict[Any, Record]
    imgToAnns: dict[Any, list[Record]]
    catToImgs: dict[Any, list[Any]]
    _source: AnnotationFile | Results | None = None
    _unquotes_ids = False  # Whether an image id such as "7" becomes 7, as in faster-coco-eval.

    def __init__(self, annotation_file: Any = None) -> None:
        if annotation_file is None:
            self._index({})
            return
        print("loading annotations into memory...")
        start = time.perf_counter()
        source = annotation_file if isinstance(annotation_file, Mapping) else AnnotationFile(annotation_file)
        print(f"Done (t={time.perf_counter() - start:0.2f}s)")
        if isinstance(source, AnnotationFile):
            self._defer(source)
        else:
            self.dataset = dict(source)
            self.createIndex()

    def _defer(self, source: AnnotationFile | Results) -> None:
        if type(self).createIndex is COCO.createIndex:
            self._source = source
            print("creating index...\nindex created!")
        else:  # A subclass builds indices of its own.
            self.dataset = source.expand()
            self.createIndex()

    def __getattr__(self, name: str) -> Any:
        if name not in DICTS or (source := self._source) is None:
            return object.__getattribute__(self, name)
        assigned = {key: value for key, value in vars(self).items() if key in DICTS}
        self._index(source.expand())
        vars(self).update(assigned)
        return vars(self)[name]

    def _index(self, dataset: Record) -> None:
        annotations = dataset.get("annotations", ())
        for records, field in ((dataset.get("images", ()), "id"), (annotations, "image_id")) * self._unquotes_ids:
            for record in records:
                record[field] = unquoted(record[field])
        by_image = defaultdict(list)
        by_category = defaultdict(list)
        for annotation in annotations:
            by_image[annotation["image_id"]].append(annotation)
        for annotation in annotations if "categories" in dataset else ():
            by_category[annotation["category_id"]].append(annotation["image_id"])
        vars(self).update(
            dataset=dataset,
            anns={annotation["id"]: annotation for annotation in annotations if "id" in annotation},
            imgs={image["id"]: image for image in dataset.get("images", ())},
            cats={category["id"]: category for category in dataset.get("categories", ())},
            imgToAnns=by_image,
            catToImgs=by_category,
            _source=None,
        )

    def createIndex(self) -> None:
        """Rebuild the indices from `dataset`."""
        print("creating index...")
        self._index(self.dataset)
        print("index created!")

    def info(self) -> None:
        """Print the file's `info` fields."""
        for key, value in self.dataset["info"].items():
            print(f"{key}: {value}")

    def getAnnIds(self, imgIds: Any = (), catIds: Any = (), areaRng: Any = (), iscrowd: Any = None) -> list[Any]:
        """The annotations that pass every filter given. `areaRng` excludes its ends."""
        images = _several(imgIds)
        kept = [a for id in images for a in self.imgToAnns.get(id, ())] if images else self.dataset["annotations"]
        kept = _where(kept, "category_id", catIds)
        if _several(areaRng):
            kept = [annotation for annotation in kept if areaRng[0] < annotation["area"] < areaRng[1]]
        return [each["id"] for each in kept if iscrowd is None or each.get("iscrowd", 0) == iscrowd]

    def getCatIds(self, catNms: Any = (), supNms: Any = (), catIds: Any = ()) -> list[Any]:
        """The categories that pass every filter given, in the file's order."""
        kept = self.dataset["categories"]
        for field, wanted in (("name", catNms), ("supercategory", supNms), ("id", catIds)):
            kept = _where(kept, field, wanted)
        return [category["id"] for category in kept]

    def getImgIds(self, imgIds: Any = (), catIds: Any = ()) -> list[Any]:
        """The images, of those given, that have every one of the categories."""
        groups = [set(self.catToImgs.get(id, ())) for id in _several(catIds)]
        if images := _several(imgIds):
            groups.insert(0, set(images))
        return list(groups[0].intersection(*groups[1:]) if groups[1:] else groups[0] if groups else self.imgs)

    def loadAnns(self, ids: Any = ()) -> list[Record]:
        """The annotations with these ids, or with this one."""
        return [self.anns[id] for id in _several(ids)]

    def loadCats(self, ids: Any = ()) -> list[Record]:
        """The categories with these ids, or with this one."""
        return [self.cats[id] for id in _several(ids)]

    def loadImgs(self, ids: Any = ()) -> list[Record]:
        """The images with these ids, or with this one."""
        return [self.imgs[id] for id in _several(ids)]

    def loadRes(self, resFile: Any) -> COCO:
        """Results on these images, from a path, a list of records or an [N, 7] array. `self` may be pycocotools'."""
        print("Loading and preparing results...")
        start = time.perf_counter()
        if isinstance(resFile, np.ndarray):
            _announce_array(resFile)
        source = Results(self, resFile)
        print(f"DONE (t={time.perf_counter() - start:0.2f}s)")
        results = COCO.__new__(COCO)
        results._unquotes_ids = getattr(self, "_unquotes_ids", False)
        results._defer(source)
        return results

    def loadNumpyAnnotations(self, data: NDArray[Any]) -> list[Record]:
        """Records from rows of image, x, y, width, height, score and category."""
        _announce_array(data)
        return array_records(data)

    def annToRLE(self, ann: Record) -> Any:
        """The annotation's polygons or runs as one compressed RLE."""
        segmentation = ann["segmentation"]
        if isinstance(segmentation, list):
            image = self.imgs[ann["image_id"]]
            return mask.merge(mask.frPyObjects(segmentation, image["height"], image["width"]))
        if isinstance(segmentation["counts"], list):
            return mask.frPyObjects(segmentation, *segmentation["size"])
        return segmentation

    def annToMask(self, ann: Record) -> Any:
        """uint8 [H, W]."""
        return mask.decode(self.annToRLE(ann))

    def showAnns(self, anns: list[Record], draw_bbox: bool = False) -> None:
        """Draw masks, skeletons and optionally boxes on matplotlib's current axes. Captions are printed."""
        for annotation in anns:
            if "caption" in annotation:
                print(annotation["caption"])
            else:
                _draw(self, annotation, draw_bbox)

    def download(self, tarDir: str | os.PathLike[str] | None = None, imgIds: Any = ()) -> int | None:
        """Fetch the images that `tarDir` lacks from their `coco_url`."""
        if tarDir is None:
            print("Please specify target directory")
            return -1
        images = self.loadImgs(imgIds) or list(self.imgs.values())
        for number, image in enumerate(images):
            start = time.perf_counter()
            download_image(image, tarDir, image["file_name"])
            print(f"downloaded {number}/{len(images)} images (t={time.perf_counter() - start:0.1f}s)")
        return None
