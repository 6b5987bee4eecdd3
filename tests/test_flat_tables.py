"""Tables with flat box columns, CSV files and Hugging Face datasets score as the same records do."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from gpucoco import Dataset, InvalidAnnotation, InvalidConfig, Params, StreamingEvaluator, evaluate
from gpucoco.cli import main
from gpucoco.io import BoxTable
from tests.oracle import reference

NAMES = {3: "cat", 7: "dog", 8: "-hot, dog"}


def make_scene():
    """Coordinates are in quarters, so that every format holds the same box. Image 12 has no objects."""
    rng = np.random.default_rng(0)
    images = [{"id": id, "file_name": f"{id:04}.jpg", "width": 400, "height": 300} for id in range(1, 13)]
    annotations, results = [], []
    for id in range(1, 60):
        box = rng.integers(40, 500, 4) / 4
        own = {"image_id": int(rng.integers(1, 12)), "category_id": int(rng.choice([*NAMES]))}
        annotations.append(own | {"id": id, "bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": 0})
        results.append(own | {"bbox": (box + rng.integers(-20, 20, 4) / 4).tolist(), "score": rng.random()})
    results.append({"image_id": 12, "category_id": 3, "bbox": [1.0, 2, 30, 40], "score": 0.9})
    categories = [{"id": id, "name": name} for id, name in NAMES.items()]
    return {"images": images, "annotations": annotations, "categories": categories}, results


TRUTH, RESULTS = make_scene()
EXPECTED = reference(TRUTH, RESULTS, Params()).stats.tolist()
FORMATS = {
    "xywh": lambda x, y, w, h: (x, y, w, h),
    "xyxy": lambda x, y, w, h: (x, y, x + w, y + h),
    "cxcywh": lambda x, y, w, h: (x + w / 2, y + h / 2, w, h),
}


def rows(records, columns="xmin ymin xmax ymax", box_format="xyxy"):
    return [
        {key: record[key] for key in ("image_id", "category_id", "score") if key in record}
        | dict(zip(columns.split(), FORMATS[box_format](*record["bbox"]), strict=True))
        for record in records
    ]


def truth_rows(*how):
    listed = rows(TRUTH["annotations"], *how)
    return [*listed, dict.fromkeys(listed[0]) | {"image_id": 12}]


def write_csv(path, records, encoding="utf-8", delimiter=","):
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, records[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(records)
    return path


def stats(truth, results):
    return evaluate(truth, results).stats.tolist()


@pytest.mark.parametrize(
    "how",
    [
        ("xmin ymin xmax ymax", "xyxy"),
        ("X_min Y_min X_max Y_max", "xyxy"),
        ("x1 y1 x2 y2", "xyxy"),
        ("bbox_x bbox_y bbox_w bbox_h", "xywh"),
        ("left top width height", "xywh"),
        ("x_center y_center width height", "cxcywh"),
    ],
)
def test_columns_that_tell_their_format(how, tmp_path):
    sides = truth_rows(*how), rows(RESULTS, *how)
    assert 0.2 < EXPECTED[0] < 0.9
    assert stats(*map(pa.Table.from_pylist, sides)) == EXPECTED
    assert stats(write_csv(tmp_path / "gt.csv", sides[0]), write_csv(tmp_path / "dt.csv", sides[1])) == EXPECTED
    for name, side in zip(("gt", "dt"), sides, strict=True):
        pyarrow.parquet.write_table(pa.Table.from_pylist(side), tmp_path / name)
    assert stats(tmp_path / "gt", tmp_path / "dt") == EXPECTED


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames(library, tmp_path):
    frame = pytest.importorskip(library).DataFrame
    assert stats(frame(truth_rows()), frame(rows(RESULTS))) == EXPECTED
    if library == "pandas":  # It writes its index, lists as text, and integers beside a gap as 3.0.
        frame(truth_rows()).to_csv(tmp_path / "gt.csv")
        frame(RESULTS).to_csv(tmp_path / "dt.csv")
        assert stats(tmp_path / "gt.csv", tmp_path / "dt.csv") == EXPECTED


@pytest.mark.parametrize("box_format", ["xywh", "cxcywh"])
def test_the_caller_says_what_the_columns_do_not(box_format, tmp_path, capsys):
    truth = write_csv(tmp_path / "gt.csv", truth_rows("x y w h", box_format))
    results = write_csv(tmp_path / "dt.csv", rows(RESULTS, "x y w h", box_format))
    with pytest.raises(InvalidAnnotation, match=r"gt\.csv.*box_format"):
        Dataset.load(truth)
    with pytest.raises(InvalidAnnotation, match=r"dt\.csv.*BoxTable"):
        evaluate(TRUTH, results)
    assert stats(Dataset.load(truth, box_format=box_format), BoxTable(results, box_format)) == EXPECTED
    assert not main(["eval", str(truth), str(results), "--gt-box-format", box_format, "--box-format", box_format])
    assert f"{EXPECTED[0]:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8-sig", ","), ("utf-16", "\t"), ("utf-8", ";")])
def test_names_as_spreadsheets_save_them(encoding, delimiter, tmp_path):
    """TensorFlow's columns, in which a width and a height are the image's."""

    def named(row):
        own = {"filename": f"{row.pop('image_id'):04}.jpg", "class": NAMES.get(row.pop("category_id"))}
        numbers = {key: str(n).replace(".", ",") if n and delimiter == ";" else n for key, n in row.items()}
        return own | {"width": 400, "height": 300} | numbers

    truth = write_csv(tmp_path / "gt.csv", list(map(named, truth_rows())), encoding, delimiter)
    results = write_csv(tmp_path / "dt.csv", list(map(named, rows(RESULTS))), encoding, delimiter)
    assert stats(TRUTH, results) == EXPECTED
    assert stats(truth, results) == pytest.approx(EXPECTED, abs=1e-12)  # The classes are in another order.


def renumbered(names=NAMES):
    """As a model's table has them: its own class numbers, and the names."""
    listed = rows(RESULTS)
    for row in listed:
        id = row.pop("category_id")
        row |= {"class_id": {3: 7, 7: 8, 8: 3}[id], "class_name": names[id], "confidence": row.pop("score")}
    return listed


def test_a_models_class_numbers_give_way_to_names():
    assert stats(TRUTH, pa.Table.from_pylist(renumbered())) == EXPECTED


def test_one_unknown_name_does_not_bring_the_numbers_back():
    listed = renumbered()
    table = pa.Table.from_pylist([*listed, listed[0] | {"class_name": "zebra"}])
    with pytest.raises(InvalidAnnotation, match="zebra"):
        evaluate(TRUTH, table)
    assert evaluate(TRUTH, table, unknown_categories="ignore").stats.tolist() == EXPECTED


def test_a_label_map_takes_whichever_column_it_lists():
    assert evaluate(TRUTH, pa.Table.from_pylist(renumbered()), label_map={7: 3, 8: 7, 3: 8}).stats.tolist() == EXPECTED
    names = {id: name.upper() for id, name in NAMES.items()}
    label_map = {name: id for id, name in names.items()}
    assert evaluate(TRUTH, pa.Table.from_pylist(renumbered(names)), label_map=label_map).stats.tolist() == EXPECTED


def test_our_own_per_detection(tmp_path):
    evaluator = StreamingEvaluator(TRUTH, Params(retain_iou=True))
    evaluator.update(RESULTS)
    tables = evaluator.tables(["per_detection"], with_boxes=True)
    assert stats(TRUTH, tables.per_detection) == EXPECTED
    for file_format in ("csv", "parquet"):
        tables.write(tmp_path, file_format)
        assert stats(TRUTH, tmp_path / f"per_detection.{file_format}") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image_id,category_id,score,a\n1,3,1,1", "no box is among"),
        ("image_id,score,x1,y1,x2,y2\n1,1,1,1,2,2", "category_id or category_name is missing"),
        ("image_id,class,label,score,x1,y1,x2,y2\n1,3,3,1,1,1,2,2", "class and label could both"),
        ("image_id,class,score,x1,y1,x2,y2\n1,3,1,1,1,wide,2", "x2 must hold numbers"),
        ("image_id,class,score,x1,y1,x2,y2,x3,y3\n1,3,1,1,1,2,2,3,3", "oriented"),
        ("image_id,class,score,x1,y1,x2,y2\n1,3,1,1,1", "not a readable table"),
        ("image_id,class,score,x1,y1,x2,y2\n1,caf\xe9,1,1,1,2,2", "not UTF-8"),
        ("", "not a readable table"),
    ],
)
def test_refusals(text, message, tmp_path):
    (tmp_path / "dt.csv").write_text(text, "latin-1")
    with pytest.raises(InvalidAnnotation, match=rf"dt\.csv.*{message}"):
        evaluate(TRUTH, tmp_path / "dt.csv")


def test_a_header_alone_is_no_results(tmp_path):
    (tmp_path / "dt.csv").write_text("image_id,class,score,x1,y1,x2,y2")
    evaluator = StreamingEvaluator(TRUTH)
    assert evaluator.update(tmp_path / "dt.csv").n_detections_accepted == 0


def test_sides_or_formats_that_are_mixed_up():
    results = pa.Table.from_pylist(rows(RESULTS))
    with pytest.raises(InvalidAnnotation, match="ground truth first"):
        Dataset.load(results)
    with pytest.raises(InvalidAnnotation, match="are 'xyxy', but"):
        evaluate(TRUTH, BoxTable(results, "xywh"))


@pytest.mark.parametrize("as_lists", [True, False])
def test_hugging_face(as_lists, tmp_path):
    datasets = pytest.importorskip("datasets")
    label = {id: n for n, id in enumerate(NAMES)}
    fields = {
        "bbox": datasets.List(datasets.Value("float32")),
        "category": datasets.ClassLabel(names=[*NAMES.values()]),
    }
    listed = []
    for image in TRUTH["images"]:
        own = [each for each in TRUTH["annotations"] if each["image_id"] == image["id"]]
        objects = [{"bbox": FORMATS["xyxy"](*each["bbox"]), "category": label[each["category_id"]]} for each in own]
        objects = {name: [each[name] for each in objects] for name in fields} if as_lists else objects
        picture = {"path": image["file_name"], "bytes": b"never decoded"}
        listed.append({"image_id": image["id"], "image": picture, "objects": objects})
    kinds = {name: datasets.List(kind) for name, kind in fields.items()} if as_lists else datasets.List(fields)
    features = datasets.Features(image_id=datasets.Value("int64"), image=datasets.Image(), objects=kinds)
    source = datasets.Dataset.from_list(listed, features).shuffle(seed=0).with_transform(lambda batch: 1 / 0)
    with pytest.raises(InvalidAnnotation, match="box_format"):
        Dataset.load(source)
    with pytest.raises(InvalidConfig, match="split"):
        Dataset.load(datasets.DatasetDict(test=source), box_format="xyxy")
    dataset = Dataset.load(datasets.DatasetDict(test=source), split="test", box_format="xyxy")
    assert list(dataset.category_names) == [*NAMES.values()]
    assert list(dataset.file_names) == [image["file_name"] for image in TRUTH["images"]]
    results = [result | {"category_id": label[result["category_id"]]} for result in RESULTS]
    assert stats(dataset, results) == EXPECTED
    with pytest.raises(InvalidAnnotation, match="Pass its to_pandas"):
        evaluate(dataset, datasets.Dataset.from_list(results))
    assert stats(dataset, datasets.Dataset.from_list(results).to_pandas()) == EXPECTED
    source.with_format(None).to_parquet(tmp_path / "test.parquet")
    assert stats(Dataset.load(tmp_path / "test.parquet", box_format="xyxy"), results) == EXPECTED


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("spelled", ["{id:04}.jpg", "{id}/street.jpg"])
def test_files_outrank_ids_that_only_count(library, spelled):
    frame = pytest.importorskip(library).DataFrame
    truth = TRUTH | {"images": [image | {"file_name": spelled.format(**image)} for image in TRUTH["images"]]}
    listed = [row | {"file_name": spelled.format(id=row["image_id"])} for row in rows(RESULTS)]
    counted = [row | {"image_id": 13 - row["image_id"]} for row in listed]
    assert stats(truth, frame(counted)) == EXPECTED
    named = frame([own | row for own, row in zip(counted, renumbered(), strict=True)])
    text = ["file_name", "class_name"]
    if library == "pandas":
        coded = named.astype(dict.fromkeys(text, "category")).drop(columns=["category_id", "score"])
    else:
        coded = named.cast(dict.fromkeys(text, pytest.importorskip(library).Categorical)).drop("category_id", "score")
    assert stats(truth, coded) == EXPECTED
    assert stats(truth, frame([row | {"file_name": "elsewhere.png"} for row in listed])) == EXPECTED
    with pytest.raises(InvalidAnnotation, match="elsewhere"):
        evaluate(truth, frame([*counted, counted[0] | {"file_name": "elsewhere.png"}]))


def test_the_images_size_is_not_taken_for_the_boxes():
    def table(width, height):
        return pa.Table.from_pylist([row | {width: 400, height: 300} for row in rows(RESULTS, "cx cy w h", "cxcywh")])

    with pytest.raises(InvalidAnnotation, match="width and w could both"):
        evaluate(TRUTH, table("width", "height"))
    assert stats(TRUTH, table("image_width", "image_height")) == EXPECTED


def test_cleared_rows_and_arrays_as_text(tmp_path):
    pandas = pytest.importorskip("pandas")
    pandas.DataFrame([row | {"bbox": np.array(row["bbox"])} for row in RESULTS]).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "b.csv").write_text((tmp_path / "a.csv").read_text() + ",,,\n,,,\n")
    assert stats(TRUTH, tmp_path / "a.csv") == stats(TRUTH, tmp_path / "b.csv") == EXPECTED


@pytest.mark.parametrize("column", ["ignore", "difficult"])
def test_ground_truth_keeps_its_flags_and_ids(column):
    flagged = [each | {"ignore": each["id"] % 3 == 0, "id": each["id"] + 100} for each in TRUTH["annotations"]]
    listed = [
        row | {column: each["ignore"], "id": each["id"]} for row, each in zip(rows(flagged), flagged, strict=True)
    ]
    table = pa.Table.from_pylist([*listed, {"image_id": 12}])
    runs = []
    for truth in (table, TRUTH | {"annotations": flagged}):
        evaluator = StreamingEvaluator(truth, Params(honor_ignore=True, retain_iou=True))
        evaluator.update(RESULTS[::2])
        runs.append((evaluator.snapshot().stats.tolist(), evaluator.tables().missed["ground_truth_id"].to_pylist()))
    assert runs[0] == runs[1]


def test_a_column_that_arrow_cannot_hold_is_named():
    frame = pytest.importorskip("pandas").DataFrame(TRUTH["annotations"][:2])
    frame["segmentation"] = [[[0, 0, 5, 0, 5, 5]], {"size": [300, 400], "counts": [120_000]}]
    with pytest.raises(InvalidAnnotation, match=r"segmentation.*Drop a column"):
        Dataset.load(frame)
