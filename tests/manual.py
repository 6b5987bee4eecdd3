"""The manual's pages, their samples, and the files and the model that the samples speak of."""

import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from markdown_it import MarkdownIt
from PIL import Image

from gpucoco import synthetic
from tests.label_map_scenes import panoptic_scene, write_panoptic

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md")), ROOT / "bench/README.md"]
SHAPE = synthetic.Shape(images=30, categories=4, objects_per_image=5, detections_per_image=20)


class Sample(NamedTuple):
    page: Path
    line: int  # So many lines of the page come before the code.
    language: str
    code: str

    @property
    def framework(self):
        """The integration that a Python sample uses, whose folder in tests/frameworks must run it; or None."""
        used = re.search(r"gpucoco\.integrations(?:\.| import )(\w+)", self.code)
        return used and used[1]


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def samples(page, language=None):
    """The page's blocks of code. An indented block has the language ""."""
    blocks = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    found = (Sample(page, block.map[0] + 1, block.info.strip(), block.content) for block in blocks)
    return [sample for sample in found if language in (None, sample.language)]


def program(chosen):
    """Samples of one page as one program. Each is on the lines that it has there, so a traceback points to it."""
    text = ""
    for sample in chosen:
        text += "\n" * (sample.line - text.count("\n")) + sample.code
    return text


def run_framework_samples(framework, **names):
    """Runs every sample for a framework, with these names defined, and returns the names that there are afterwards."""
    chosen = [sample for page in PAGES for sample in samples(page, "python") if sample.framework == framework]
    assert chosen
    for sample in chosen:
        exec(compile(program([sample]), sample.page, "exec"), names)
    return names


def training_names():
    """What the README's loop leaves to its reader. The model replays dt.json, and an image is its position."""
    found = synthetic.generate(SHAPE)[1]
    padded = {name: column.reshape(SHAPE.images, -1, *column.shape[1:]) for name, column in found.items()}
    corners, sides = np.split(padded["bbox"], 2, axis=-1)
    outputs = np.dstack([corners, corners + sides]), padded["score"], padded["category_id"]
    batches = np.array_split(np.arange(SHAPE.images), 4)
    return {
        "model": lambda images: [output[images] for output in outputs],
        "segmenter": lambda images: (
            np.ones((len(images), SHAPE.detections_per_image, 16, 16)),
            *(output[images] for output in outputs[1:]),
        ),
        "train_one_epoch": lambda model: None,
        "val_loader": [(images, padded["image_id"][images, 0]) for images in batches],
    }


def write_files(folder):
    """One scene as COCO JSON, YOLO, Pascal VOC and DOTA. A class's name is its id, so that dt.json suits them all."""
    truth, found = synthetic.generate(SHAPE)
    dataset = synthetic.as_annotation_file(SHAPE, truth, found)
    for annotation in dataset["annotations"]:
        annotation["segmentation"] = [list(map(float, _corners(annotation).split()))]
    results = synthetic.as_records(found)
    half = len(results) // 2
    names = {category["id"]: str(category["id"]) for category in dataset["categories"]}
    documents = {
        "gt.json": dataset,
        "dt.json": results,
        "old.json": results[::2],
        "new.json": results,
        "shard0.json": results[:half],
        "shard1.json": results[half:],
        "data.yaml": {"val": "images/val", "names": ["background", *names.values()]},
    }
    files = {name: [json.dumps(document)] for name, document in documents.items()}
    files["ImageSets/Main/test.txt"] = [image["id"] for image in dataset["images"]]
    (folder / "images/val").mkdir(parents=True)
    blank = Image.new("1", (synthetic.WIDTH, synthetic.HEIGHT))
    for id in files["ImageSets/Main/test.txt"]:
        blank.save(folder / f"images/val/{id}.png")
        own = [each for each in dataset["annotations"] if each["image_id"] == id]
        files[f"labels/val/{id}.txt"] = map(_yolo_line, own)
        files[f"Annotations/{id}.xml"] = ["<annotation>", *map(_voc_element, own), "</annotation>"]
        files[f"labelTxt/{id}.txt"] = [f"{_corners(each)} class{each['category_id']} 0" for each in own]
    for each in results:
        for predictions in ("predictions", "runs/detect/val/labels"):
            files.setdefault(f"{predictions}/{each['image_id']}.txt", []).append(f"{_yolo_line(each)} {each['score']}")
        line = f"{each['image_id']} {each['score']} {_corners(each)}"
        files.setdefault(f"Task1_results/Task1_class{each['category_id']}.txt", []).append(line)
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    _write_label_maps(folder)


def _write_label_maps(folder):
    scene = panoptic_scene(1)
    (folder / "panoptic").mkdir()
    write_panoptic(folder / "panoptic", *scene)
    for name, side in zip(("dt", "gt"), scene, strict=True):
        (folder / "semantic" / name).mkdir(parents=True)
        for number, (ids, _) in enumerate(side):
            Image.fromarray((ids % 4).astype(np.uint8)).save(folder / f"semantic/{name}/{number}.png")


def _yolo_line(record):
    x, y, width, height = np.divide(record["bbox"], (synthetic.WIDTH, synthetic.HEIGHT) * 2)
    return f"{record['category_id']} {x + width / 2} {y + height / 2} {width} {height}"


def _voc_element(record):
    x, y, width, height = record["bbox"]
    box = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax>"
    return f"<object><name>{record['category_id']}</name><bndbox>{box}</bndbox></object>"


def _corners(record):
    x, y, width, height = record["bbox"]
    return f"{x} {y} {x + width} {y} {x + width} {y + height} {x} {y + height}"
