"""One small scene, and writers that save it as YOLO, Pascal VOC and DOTA files."""

import numpy as np
from PIL import Image

NAMES = ["cat", "no", "traffic light"]  # YAML would usually read the second as false.
SIZE = np.array([256, 128])  # Powers of two keep the fractions exact.
STEMS = ["a.rf.1", "b", "c", "d", "empty"]


def scene(kind="bbox"):
    """COCO ground truth and results, with each record's YOLO numbers under "yolo"."""
    random = np.random.default_rng(0)

    def record(image, category, box):
        corner, size = box[:2], box[2:]
        made = {"image_id": image, "category_id": category, "bbox": box.tolist(), "area": float(size.prod())}
        made["yolo"] = [*(corner + size / 2) / SIZE, *size / SIZE]
        if kind == "segm":
            points = corner + size * [[0, 0], [1, 0.5], [0.5, 1], [0.25, 1], [0, 1]][: 3 + 2 * (category % 2)]
            area = abs(np.linalg.det(np.stack([points, np.roll(points, 1, 0)], 1)).sum()) / 2
            made |= {"segmentation": [points.ravel().tolist()], "yolo": (points / SIZE).ravel(), "area": area}
        if kind == "keypoints":
            points = corner + size * [[0, 0], [1, 0.5]]
            made |= {"keypoints": np.c_[points, [2, 1]].ravel().tolist(), "num_keypoints": 2}
            made |= {"area": 0.53 * made["area"], "yolo": [*made["yolo"], *np.c_[points / SIZE, [2, 1]].ravel()]}
        return made

    annotations = []
    results = []
    for number in range(24):
        box = random.integers(8, 60, 4).astype(float)
        annotations.append(record(number // 6, number % 3, box) | {"id": number + 1, "iscrowd": 0})
        for _ in range(2):
            results.append(
                record(number // 6, number % 3, box + random.integers(-4, 5, 4)) | {"score": random.random()}
            )
    images = [{"id": n, "file_name": f"{stem}.jpg", "width": 256, "height": 128} for n, stem in enumerate(STEMS)]
    categories = [{"id": n, "name": name} for n, name in enumerate(NAMES)]
    return {"images": images, "categories": categories, "annotations": annotations}, results


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def write_lines(folder, records, line, name=lambda record: STEMS[record["image_id"]]):
    for stem in set(map(name, records)):
        write(folder / f"{stem}.txt", "".join(line(record) + "\n" for record in records if name(record) == stem))
    return folder


def words(*values):
    return " ".join(map(str, values))


def write_yolo(root, ground_truth, results, more=""):
    (root / "images/val").mkdir(parents=True)
    for stem in STEMS:
        Image.new("L", tuple(SIZE)).save(root / f"images/val/{stem}.jpg")
    write_lines(root / "labels/val", ground_truth["annotations"], lambda r: words(r["category_id"], *r["yolo"]))
    write_lines(root / "predictions", results, lambda r: words(r["category_id"], *r["yolo"], r["score"]))
    return write(root / "data.yaml", f"val: images/val\nnames: [{', '.join(NAMES)}]\n{more}"), root / "predictions"


def xyxy(record):
    x, y, width, height = record["bbox"]
    return x, y, x + width, y + height


def corners(record):
    return [xyxy(record)[side] for side in (0, 1, 2, 1, 2, 3, 0, 3)]


def write_voc(folder, ground_truth):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    for image, stem in enumerate(STEMS):
        objects = [
            f"<object><part><name>head</name>{box.format(1, 1, 2, 2)}</part><name>{NAMES[r['category_id']]}</name>"
            f"<difficult>{int(r['id'] % 5 == 0)}</difficult>{box.format(*xyxy(r))}</object>\n"
            for r in ground_truth["annotations"]
            if r["image_id"] == image
        ]
        size = "<size><width>256</width><height>128</height></size>"
        write(
            folder / f"{stem}.xml",
            f"<annotation><filename>{stem}.jpg</filename>{size}\n{''.join(objects)}</annotation>",
        )
    return folder


def plain(records, *dropped):
    return [{key: value for key, value in record.items() if key not in ("yolo", *dropped)} for record in records]


def named(results):
    return [r | {"image_id": STEMS[r["image_id"]], "category_id": NAMES[r["category_id"]]} for r in plain(results)]


def assert_same(summary, expected):
    assert 0 < expected.metrics["AP"] < 1
    assert summary.precision.tobytes() == expected.precision.tobytes()
