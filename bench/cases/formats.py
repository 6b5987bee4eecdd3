"""Reading a folder of 5,000 images' labels, beside hotcoco. Both sides end with boxes in pixels."""

import io

import gpucoco
from bench.agreement import Agreement
from bench.harness import Case
from bench.workloads import workload

# These have the elements and the white space of the VOC2012 files.
VOC_FILE = """<annotation>
\t<folder>VOC2012</folder>
\t<filename>{stem}.jpg</filename>
\t<source>
\t\t<database>Generated</database>
\t\t<annotation>Generated</annotation>
\t\t<image>none</image>
\t</source>
\t<size>
\t\t<width>{width}</width>
\t\t<height>{height}</height>
\t\t<depth>3</depth>
\t</size>
\t<segmented>0</segmented>
{objects}</annotation>
"""
VOC_OBJECT = """\t<object>
\t\t<name>{}</name>
\t\t<pose>Unspecified</pose>
\t\t<truncated>0</truncated>
\t\t<difficult>0</difficult>
\t\t<bndbox>
\t\t\t<xmin>{:.0f}</xmin>
\t\t\t<ymin>{:.0f}</ymin>
\t\t\t<xmax>{:.0f}</xmax>
\t\t\t<ymax>{:.0f}</ymax>
\t\t</bndbox>
\t</object>
"""
WIDTH = 640
HEIGHT = 480


def labels_by_image(setting):
    """The classes' names, and for each file stem its (class, x, y, width, height) rows."""
    dataset = gpucoco.Dataset.load(workload("coco", setting.seed).truth)
    rows = [[] for _ in dataset.image_ids]
    for image, category, box in zip(dataset.image, dataset.category, dataset.boxes.tolist(), strict=True):
        rows[image].append((category, *box))
    return [f"class{id}" for id in dataset.category_ids], {f"{image:012}": each for image, each in enumerate(rows)}


def reading(setting, path, read_with_hotcoco):
    def ours():
        dataset = gpucoco.Dataset.load(path)
        return len(dataset.image_ids), len(dataset.boxes)

    def hotcoco():
        coco = read_with_hotcoco(__import__("hotcoco").COCO)
        return len(coco.get_img_ids()), len(coco.get_ann_ids())

    jobs = {"hotcoco": hotcoco} if "hotcoco" in setting.peers else {}
    return Case(ours, jobs, agreement=Agreement("The counts of images and of objects"))


def yolo(setting):
    from PIL import Image

    names, by_image = labels_by_image(setting)
    images = setting.folder / "images"
    labels = setting.folder / "labels"
    images.mkdir()
    labels.mkdir()
    picture = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT)).save(picture, "JPEG", comment=b"no stem yet.")
    for stem, rows in by_image.items():
        # As among photographs, no two headers are the same.
        (images / f"{stem}.jpg").write_bytes(picture.getvalue().replace(b"no stem yet.", stem.encode()))
        lines = [
            f"{label} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} {w / WIDTH:.6f} {h / HEIGHT:.6f}\n"
            for label, x, y, w, h in rows
        ]
        (labels / f"{stem}.txt").write_text("".join(lines), "utf-8")
    listing = f"nc: {len(names)}\nnames: [{', '.join(names)}]\n"
    (labels / "data.yaml").write_text(listing, "utf-8")  # hotcoco looks for it here.
    (setting.folder / "data.yaml").write_text(f"val: images\n{listing}", "utf-8")
    return reading(setting, setting.folder / "data.yaml", lambda coco: coco.from_yolo(str(labels), str(images)))


def voc(setting):
    names, by_image = labels_by_image(setting)
    for stem, rows in by_image.items():
        objects = "".join(VOC_OBJECT.format(names[label], x, y, x + w, y + h) for label, x, y, w, h in rows)
        text = VOC_FILE.format(stem=stem, width=WIDTH, height=HEIGHT, objects=objects)
        (setting.folder / f"{stem}.xml").write_text(text, "utf-8")
    return reading(setting, setting.folder, lambda coco: coco.from_voc(str(setting.folder)))


def dota(setting):
    names, by_image = labels_by_image(setting)
    for stem, rows in by_image.items():
        lines = ["imagesource:Generated", "gsd:0.5"]
        for label, x, y, w, h in rows:
            corners = x, y, x + w, y, x + w, y + h, x, y + h
            lines.append(" ".join(f"{value:.1f}" for value in corners) + f" {names[label]} 0")
        (setting.folder / f"{stem}.txt").write_text("\n".join(lines) + "\n", "utf-8")
    return reading(setting, setting.folder, lambda coco: coco.from_dota(str(setting.folder)))


CASES = {"formats/yolo": yolo, "formats/voc": voc, "formats/dota": dota}
