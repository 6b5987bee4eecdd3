"""Ultralytics' own code writes labels and predictions, loads them and scores them. The readers must agree with it."""

import json
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from gpucoco import Dataset, EvalWarning, InvalidAnnotation, Params, StreamingEvaluator, evaluate
from gpucoco.io.ultralytics_loader import as_read_by
from tests import ultralytics_oracle
from tests.label_scenes import write

pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|area):gpucoco.EvalWarning")
NAMES = {0: "bus", 1: "storage tank", 2: "van"}
JOINTS = 5
STEMS = ["day/000139", "day/a b", "night/c.rf.1", "night/late/d", "e", "repeated", "outside", "broken", "background"]


@pytest.fixture(scope="module")
def torch():
    try:
        ultralytics_oracle.package()
    except ImportError:
        pytest.skip("Ultralytics is not installed")
    import torch

    return torch


def write_labels(torch, root, task, random):
    """Objects lie apart, in the cells of a grid. The last class has none, so no class number gives the count away."""
    from ultralytics.engine.results import Results

    for stem in STEMS:
        width, height = random.permutation([256, random.integers(200, 256)]).tolist()  # None needs resizing.
        exif = Image.Exif()
        exif[0x0112] = turn = int(random.choice([1, 6]))
        path = root / f"images/val/{stem}.{random.choice(['jpg', 'png'])}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (height, width) if turn == 6 else (width, height)).save(path, exif=exif)
        if stem == "broken":
            path.write_bytes(b"not an image")
        if stem == "background":
            continue
        centres = np.array([[50, 50], [150, 50], [50, 150], [150, 150]]) + random.integers(-5, 5, (4, 2))
        sides = 2 * random.integers(15, 30, (4, 2))
        ends = np.c_[np.ones(4), random.integers(0, 2, 4)]
        boxes = np.c_[centres - sides / 2, centres + sides / 2]
        shapes = {"boxes": np.c_[boxes, ends]}
        if task == "obb":
            shapes = {"obb": np.c_[centres, sides, random.uniform(0, 1.5, 4), ends]}
        if task == "pose":
            points = centres[:, None] + random.uniform(-0.5, 0.5, (4, JOINTS, 2)) * sides[:, None]
            shapes["keypoints"] = np.dstack([points, random.integers(1, 3, (4, JOINTS))])
        if task == "segment":
            shapes["masks"] = np.zeros((4, height, width))
            for mask, (left, top, right, bottom) in zip(shapes["masks"], boxes.astype(int), strict=True):
                mask[top:bottom, left : left + 9] = mask[top : top + 9, left:right] = 1
        tensors = {name: torch.tensor(value, dtype=torch.float32) for name, value in shapes.items()}
        labels = root / f"labels/val/{stem}.txt"
        Results(np.zeros((height, width), np.uint8), "", NAMES, **tensors).save_txt(labels)
        first = labels.read_text().splitlines()[0].split()
        if stem == "repeated":
            write(labels, labels.read_text() + " ".join(first))
        if stem == "outside":
            moved = (f"{float(number) + (number not in ('1', '2')):g}" for number in first[1:])
            write(labels, labels.read_text() + " ".join([first[0], *moved]))


def predict(torch, validator, batch, index, task, random):
    """Each object is found, perhaps as another class; and again far off. Polygon IoU and ProbIoU agree on both."""
    truth = validator._prepare_batch(index, batch)
    count = 2 * len(truth["cls"])
    shift = torch.tensor(np.r_[np.zeros(count // 2), np.full(count // 2, 40)], dtype=torch.float32)[:, None]
    boxes = truth["bboxes"].reshape(count // 2, 5 if task == "obb" else 4).repeat(2, 1)
    if task in ("detect", "pose"):
        shift += torch.tensor(random.uniform(-8, 8, (count, 1)), dtype=torch.float32)
    if task == "obb":
        boxes[:, :2] += 1.2 * shift
    else:
        boxes += 0.3 * shift  # No box leaves its image, where saving would clip it.
    labels = torch.where(torch.tensor(random.random(count) < 0.2), 0, truth["cls"].repeat(2))
    found = {"bboxes": boxes, "cls": labels, "conf": torch.tensor(random.uniform(0.1, 1, count), dtype=torch.float32)}
    if task == "pose":
        noise = torch.tensor(random.normal(0, 6, (count, JOINTS, 3)), dtype=torch.float32)
        found["keypoints"] = truth["keypoints"].repeat(2, 1, 1) + noise
        found["keypoints"][..., 2] = 0.9
    if task == "segment":
        found["masks"] = torch.zeros((count, *truth["imgsz"]), dtype=torch.uint8)
        for mask, (left, top, right, bottom) in zip(found["masks"], boxes.round().int().clamp(min=0), strict=True):
            mask[top:bottom, left:right] = 1
    order = found["conf"].argsort(descending=True)  # A model gives them in this order, and matching relies on it.
    return {name: column[order] for name, column in found.items()}


def validate(torch, root, task, random):
    """The validator, once it has loaded the labels, scored the predictions and saved them."""
    from ultralytics.models import yolo

    kinds = {
        "detect": yolo.detect.DetectionValidator,
        "segment": yolo.segment.SegmentationValidator,
        "pose": yolo.pose.PoseValidator,
        "obb": yolo.obb.OBBValidator,
    }
    saving = {"save_txt": True, "save_conf": True, "save_json": True, "plots": False}
    validator = kinds[task](save_dir=root / "run", args={"imgsz": 256, "workers": 0, "overlap_mask": False, **saving})
    validator.data = {"val": str(root / "images/val"), "names": NAMES, "nc": len(NAMES), "channels": 3}
    validator.data |= {"kpt_shape": [JOINTS, 3]} if task == "pose" else {}
    write(root / "data.yaml", json.dumps(validator.data))
    validator.device, validator.stride, validator.training = torch.device("cpu"), 32, False
    validator.dataloader = validator.get_dataloader(validator.data["val"], 1)
    validator.init_metrics(types.SimpleNamespace(names=NAMES))
    for batch in validator.dataloader:
        batch = validator.preprocess(batch)
        validator.update_metrics([predict(torch, validator, batch, 0, task, random)], batch)
    write(root / "run/predictions.json", json.dumps(validator.jdict))
    return validator


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_its_files_give_its_labels_and_its_figures(torch, tmp_path, task, seed):
    random = np.random.default_rng(seed)
    write_labels(torch, tmp_path, task, random)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        validator = validate(torch, tmp_path, task, random)
    whole = Dataset.load(tmp_path)
    with pytest.warns(EvalWarning, match=r"1 repeated line.*2 corrupt image"):
        dataset = as_read_by(whole, "ultralytics")
    assert dataset.is_oriented == (task == "obb")

    loaded = {Path(labels["im_file"]).stem: labels for labels in validator.dataloader.dataset.labels}
    assert sorted(loaded) == list(dataset.image_ids)
    for position, id in enumerate(dataset.image_ids):
        own = dataset.image == position
        boxes = dataset.boxes[own] / np.tile(dataset.image_sizes[position, ::-1], 2)
        ours = np.c_[dataset.category[own], boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]
        theirs = np.c_[loaded[id]["cls"], loaded[id]["bboxes"]]
        np.testing.assert_allclose(
            *(rows[np.argsort(rows[:, 1] + 3 * rows[:, 2])] for rows in (ours, theirs)), atol=1e-6
        )

    figures = validator.get_stats()
    sources = [tmp_path / "run/predictions.json"]
    if task != "segment":  # A saved outline runs through its pixels' centres, so its box is not the model's.
        sources.append(tmp_path / "run")
    if task == "obb":
        validator.is_dota = True
        validator.eval_json({})
        sources.append(tmp_path / "run/predictions_txt")
    iou_types = {"pose": {"bbox": "B", "keypoints": "P"}, "obb": {"obb": "B"}}.get(task, {"bbox": "B"})
    for iou_type, letter in iou_types.items():
        params = Params(protocol="ultralytics", iou_type=iou_type)
        expected = [figures[f"metrics/{name}({letter})"] for name in ("mAP50-95", "mAP50")]
        assert 0 < expected[0] < 0.99
        for source in sources:
            metrics = evaluate(whole, source, params).metrics
            assert [metrics["AP"], metrics["AP50"]] == pytest.approx(expected, abs=1e-6), (iou_type, source)
    if task == "segment":
        by_json, by_text = (
            evaluate(whole, source, Params(protocol="ultralytics")) for source in (*sources, tmp_path / "run")
        )
        assert by_text.metrics["AP50"] == pytest.approx(by_json.metrics["AP50"], abs=0.1)


SOUND_LINES = {"detect": "1 .5 .5 .2 .2", "segment": "1 .1 .1 .6 .1 .4 .7", "pose": "1 .5 .5 .2 .2 .4 .4 2 .6 .6 1"}


def spoiled_labels(line):
    """Label files that have a sound line, and then that line with one change."""
    words = line.split()
    changed = [" ".join(words[:count]) for count in (2, 4, len(words) - 1)]
    changed += [line + ending for ending in (" 0.9", " 0.9 7", " # note")] + ["# note", line.replace(" ", ",")]
    for position in (0, 1, 3, len(words) - 2):
        for word in ("3", "2", "-1", "-0.005", "1.5", "0.0", "nan", "inf", "120", "bus", "0,5"):
            if len(words) == 11 and position in (1, 3) and word in ("3", "120", "inf"):
                continue  # The loader takes a pose's box in pixels, which is refused here.
            changed.append(" ".join([*words[:position], word, *words[position + 1 :]]))
    texts = [f"{line}\n{other}\n".encode() for other in changed]
    return texts + [line.encode(encoding) for encoding in ("utf-8-sig", "utf-16")]


@pytest.mark.parametrize("task", SOUND_LINES)
def test_the_images_that_its_loader_calls_corrupt_are_left_out(torch, tmp_path, task):
    from ultralytics.data.utils import verify_image_label

    pose = (2, 3) if task == "pose" else (0, 0)
    write(
        tmp_path / "data.yaml", json.dumps({"val": "images", "names": NAMES} | ({"kpt_shape": pose} if pose[0] else {}))
    )
    (tmp_path / "images").mkdir()
    (tmp_path / "labels").mkdir()
    counts = {}
    for number, text in enumerate(spoiled_labels(SOUND_LINES[task])):
        image, labels = tmp_path / f"images/a{number:02}.png", tmp_path / f"labels/a{number:02}.txt"
        Image.new("RGB", (40, 30)).save(image)
        labels.write_bytes(text)
        write(tmp_path / f"run/{labels.name}", "1 .5 .5 .2 .2 0.9")
        with np.errstate(all="ignore"):
            loaded = verify_image_label((str(image), str(labels), "", task == "pose", len(NAMES), *pose, False))[1]
        if loaded is not None:
            counts[image.stem] = len(loaded)

    params = Params(protocol="ultralytics")
    with pytest.warns(EvalWarning, match=f"{number + 1 - len(counts)} corrupt image.*'a00.png': line 2"):
        evaluator = StreamingEvaluator(tmp_path, params)
    assert dict(zip(evaluator.dataset.image_ids, np.bincount(evaluator.dataset.image), strict=True)) == counts
    evaluator.update(tmp_path / "run")
    assert evaluator.detections_seen == len(counts)
    merged = StreamingEvaluator.from_partials(tmp_path, params, [evaluator.snapshot_to_partial()])
    assert merged.snapshot().metrics == evaluator.snapshot().metrics
    with pytest.raises(InvalidAnnotation, match=r"a00\.png: line 2"):
        StreamingEvaluator(Dataset.load(tmp_path, protocol="ultralytics"))
    with pytest.raises(InvalidAnnotation, match=r"\.txt: line"):
        Dataset.load(tmp_path)
