"""Generated images of coloured shapes, with labels and an imperfect detector's results for every IoU type.

`python -m tests.picture_scenes FOLDER` writes the example that docs/report.png shows.
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from gpucoco.compat import mask

WIDTH = 480
HEIGHT = 360
RADII = {  # Each shape has its points at these distances from its centre, at even angles.
    "disc": [1] * 24,
    "hexagon": [1] * 6,
    "square": [1] * 4,
    "triangle": [1] * 3,
    "star": [1, 0.5] * 5,
    "cog": [1, 1, 0.75, 0.75] * 8,
}
FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints", "obb": "corners"}


def _around(radii, x, y, size, angle):
    angles = angle + 2 * np.pi * np.arange(len(radii)) / len(radii)
    return np.stack([x + size * np.cos(angles) * radii, y + size * np.sin(angles) * radii], axis=1).round(1)


def _record(image_id, category, pose):
    points = _around(list(RADII.values())[category], *pose)
    box = [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]
    joints = np.hstack([_around(np.linspace(0.3, 0.9, 17), *pose), np.full((17, 1), 2)])
    return {
        "image_id": image_id,
        "category_id": category + 1,
        "bbox": box,
        "segmentation": [points.ravel().tolist()],
        "keypoints": joints.ravel().tolist(),
        "corners": _around([1.35] * 4, *pose).ravel().tolist(),
    }


def picture_scene(folder, iou_type="bbox", images=12, seed=0, sloppiness=1.0):
    """The ground truth and the results. The images go into `folder`, and depend on the seed alone."""
    rng = np.random.default_rng(seed)
    truth = {
        "images": [],
        "annotations": [],
        "categories": [{"id": n + 1, "name": name} for n, name in enumerate(RADII)],
    }
    results = []
    Path(folder).mkdir(parents=True, exist_ok=True)
    for image_id in range(1, images + 1):
        image = Image.fromarray(rng.integers(35, 105, (3, 4, 3), np.uint8)).resize((WIDTH, HEIGHT), Image.BICUBIC)
        for cell in rng.permutation(6)[: rng.integers(3, 6)]:
            category = int(rng.integers(len(RADII)))
            middle = np.array([cell % 3 * 150 + 90, cell // 3 * 165 + 100]) + rng.uniform(-18, 18, 2)
            pose = np.array([*middle, rng.uniform(32, 62), rng.uniform(0, 6)])
            record = _record(image_id, category, pose)
            ImageDraw.Draw(image).polygon(record["segmentation"][0], fill=tuple(rng.integers(130, 240, 3).tolist()))
            if rng.random() > 0.06:  # The others were forgotten by the annotator.
                facts = {"area": float(2 * pose[2] ** 2), "iscrowd": int(rng.random() < 0.03), "num_keypoints": 17}
                truth["annotations"].append(record | facts | {"id": len(truth["annotations"]) + 1})
            for attempt in range(3):
                error = rng.normal(0, 0.07 * (1 + 2 * attempt) * sloppiness, 4) * [pose[2], pose[2], pose[2] / 2, 0.3]
                is_confused, is_dropped = rng.random(2) < [0.1 * sloppiness, 0.12 + 0.25 * attempt]
                found = _record(image_id, category ^ int(is_confused), pose + error)
                if iou_type == "segm":
                    rle = mask.frPyObjects(found["segmentation"], HEIGHT, WIDTH)[0]
                    found["segmentation"] = rle | {"counts": rle["counts"].decode()}
                score = round(rng.beta(6 if attempt == 0 else 2, 2 + attempt), 2)
                if not is_dropped:
                    results.append(
                        {name: found[name] for name in ("image_id", "category_id", FIELDS[iou_type])} | {"score": score}
                    )
        image.save(Path(folder, f"{image_id:04}.png"), compress_level=1)
        truth["images"].append({"id": image_id, "file_name": f"{image_id:04}.png", "width": WIDTH, "height": HEIGHT})
    return truth, results


if __name__ == "__main__":
    for name, content in zip(("gt", "dt"), picture_scene(Path(sys.argv[1], "images"), images=200), strict=True):
        Path(sys.argv[1], f"{name}.json").write_text(json.dumps(content))
