"""YOLO, Pascal VOC and DOTA files as people and other systems save them."""

import shutil
import unicodedata

import pytest

from gpucoco import Dataset, InvalidAnnotation, evaluate
from gpucoco.io import voc
from tests.label_scenes import NAMES, STEMS, assert_same, scene, write, write_yolo

BOX = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>8</ymax></bndbox>"
CORNERS = "1 2 5 2 5 8 1 8"


@pytest.fixture
def yolo(tmp_path):
    return write_yolo(tmp_path, *scene())


@pytest.fixture
def clean():
    return evaluate(*scene())


def an_object(name="cat", more=""):
    return f"<object><name>{name}</name>{BOX}{more}</object>"


def annotation(*parts):
    return f"<annotation>{''.join(parts)}</annotation>"


def rows(dataset):
    """Each annotation's image, class, box and whether it is difficult."""
    images = [dataset.image_ids[image] for image in dataset.image]
    names = [dataset.category_names[category] for category in dataset.category]
    return list(zip(images, names, dataset.boxes.tolist(), dataset.ignore.tolist(), strict=True))


def decomposed(name):
    return unicodedata.normalize("NFD", name)


# Folders


def test_ids_and_order_do_not_depend_on_how_accents_are_stored(tmp_path):
    for stem in (decomposed("é"), "f", "B", "a"):
        write(tmp_path / f"{stem}.xml", annotation(an_object()))
    assert [row[0] for row in rows(Dataset.load(tmp_path))] == ["B", "a", "f", "é"]


@pytest.mark.posix
def test_a_link_to_nothing_is_not_a_background(yolo, tmp_path):
    try:
        (tmp_path / "labels/val/empty.txt").symlink_to(tmp_path / "gone")
    except OSError:
        pytest.skip("links need a privilege on Windows")
    with pytest.raises(FileNotFoundError, match=r"empty\.txt"):
        Dataset.load(yolo[0])


def test_large_files_are_read_whole(tmp_path):
    write(tmp_path / "a.txt", f"{CORNERS} ship 0\r\n".encode("utf-16-le") * 5000)
    assert rows(Dataset.load(tmp_path)) == [("a", "ship", [1, 2, 4, 6], False)] * 5000


# YOLO


def test_folders_and_stems_in_another_case(yolo, clean, tmp_path):
    (tmp_path / "labels/val/b.txt").rename(tmp_path / "labels/val/B.txt")
    (tmp_path / "labels").rename(tmp_path / "Labels")
    (tmp_path / "images").rename(tmp_path / "Images")
    yolo[0].unlink()
    description = write(tmp_path / "Data.YAML", "val: Images/val\nnc: 3")
    for source in (description, tmp_path, tmp_path / "Labels/val"):
        assert_same(evaluate(source, yolo[1]), clean)


def test_an_image_does_not_take_the_labels_of_one_that_differs_in_case(yolo, tmp_path):
    shutil.copy(tmp_path / "images/val/b.jpg", tmp_path / "images/val/B.png")
    assert {row[0] for row in rows(Dataset.load(yolo[0]))} == set(STEMS[:4])


def test_an_image_and_its_labels_may_store_accents_differently(yolo, tmp_path):
    (tmp_path / "images/val/b.jpg").rename(tmp_path / decomposed("images/val/é.jpg"))
    (tmp_path / "labels/val/b.txt").rename(tmp_path / "labels/val/é.txt")
    assert [row[0] for row in rows(Dataset.load(yolo[0]))].count("é") == 6


def test_repeated_stems_are_joined_to_their_folders_by_slashes(yolo, tmp_path):
    for kind in ("images", "labels"):
        shutil.copytree(tmp_path / kind / "val", tmp_path / kind / "more")
    dataset = Dataset.load(write(yolo[0], "val: [images/val, images\\more]"))
    assert dataset.image_ids == tuple(f"{folder}/{stem}" for folder in ("more", "val") for stem in STEMS)
    assert dataset.file_names[1] == "more/b.jpg"


def test_a_stem_may_begin_as_a_list_of_classes_does(yolo, clean, tmp_path):
    for path in [*tmp_path.glob("*/**/c.*")]:
        path.rename(path.with_stem("classes.2"))
    write(yolo[1] / "README.roboflow.txt", "Notes")
    assert evaluate(*yolo).stats.tolist() == clean.stats.tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_lists_with_comments_quotes_and_backslashes(yolo, clean, tmp_path, encoding):
    entries = "".join(f'".\\images\\val\\{stem}.jpg" \r\n' for stem in STEMS)
    write(tmp_path / "list.txt", f"# The split\r\n{entries}".encode(encoding))
    write(tmp_path / "labels/val/classes.txt", "# The classes\r\n#\r\n#1\r\ncafé\r\n\r\n".encode(encoding))
    dataset = Dataset.load(write(yolo[0], "val: list.txt".encode(encoding)))
    assert dataset.category_names == ["#", "#1", "café"]
    assert_same(evaluate(dataset, yolo[1]), clean)


def test_a_local_code_page_is_harmless_in_comments(yolo, clean, tmp_path):
    for path in (yolo[0], tmp_path / "labels/val/b.txt"):
        write(path, "# café\n".encode("cp1252") + path.read_bytes())
    assert Dataset.load(yolo[0]).category_names == NAMES
    assert_same(evaluate(*yolo), clean)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": "val: images\nnames: [a, b, café]"}, r"data\.yaml: names: .* save the file as UTF-8"),
        ({"data.yaml": "val: café"}, r"data\.yaml: val: .* save the file as UTF-8"),
        ({"data.yaml": "val: images", "labels/val/classes.txt": "a\ncafé"}, r"classes\.txt: line 2: .* as UTF-8"),
        ({"data.yaml": 'nc: 3\nval: "images\\day"'}, "line 2: not valid YAML: .* backslashes"),
        ({"data.yaml": "val: list.txt", "list.txt": "gone/a.jpg"}, r"a\.jpg: there is no such image"),
        ({"predictions/b.txt": "0 50 50 10 10 .9\n" * 40}, r"b\.txt: line 1: .* pixels"),
        ({"labels/val/a.rf.1.txt": "0 0,5 0,5 0,1 0,1 0,2 0,2 0,3 0,3"}, "'0,5' is not a number"),
    ],
)
def test_yolo_errors_name_their_cause(yolo, tmp_path, files, message):
    for file, text in files.items():
        write(tmp_path / file, text.encode("cp1252"))
    with pytest.raises(InvalidAnnotation, match=message):
        evaluate(*yolo)


def test_one_stray_prediction_is_scored(yolo, clean):
    write(yolo[1] / "empty.txt", "0 3 3 .1 .1 1e-9")
    assert_same(evaluate(*yolo), clean)


@pytest.mark.parametrize(("ending", "message"), [("nan 0", "not finite"), ("0 0 # a cat", "'#' is not a number")])
def test_a_faulty_polygon_is_not_taken_for_dota(yolo, tmp_path, ending, message):
    write(tmp_path / "labels/val/a.rf.1.txt", f"0 0 0 1 0 1 1 0 1 {ending}")
    with pytest.raises(InvalidAnnotation, match=message):
        Dataset.load(tmp_path / "labels/val")


# Pascal VOC


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [
        ("ISO-8859-1", "latin-1"),
        ("UTF-8", "utf-16"),
        ("UTF-8", "utf-32"),
        ("UTF-16", "utf-8-sig"),
        ("utf-16", "utf-8"),
        ("ISO-8859-1", "utf-8-sig"),
    ],
)
@pytest.mark.parametrize("more", ["", "<difficult> 0 </difficult>"], ids=["by query", "by element"])
def test_each_xml_file_has_its_own_encoding(tmp_path, declared, encoding, more):
    text = annotation(an_object("café", more))
    write(tmp_path / "a.xml", f'<?xml version="1.0" encoding="UTF-8" standalone="no"?>{text}')
    write(tmp_path / "b.xml", f'<?xml version="1.0" encoding="{declared}"?>{text}'.encode(encoding))
    assert rows(Dataset.load(tmp_path)) == [(stem, "café", [1, 2, 4, 6], False) for stem in "ab"]


@pytest.mark.parametrize("batch_files", [1, 2])
@pytest.mark.parametrize(
    ("first", "second", "difficult"),
    [
        (an_object(more="<difficult>1</difficult><difficult>1</difficult>"), an_object("dog"), True),
        (an_object(more="<name>kitten</name>"), an_object("dog"), False),
        (an_object("c<!-- -->a<?pi?>t"), an_object("<![CDATA[dog]]>"), False),
        (an_object() + "<!-- <object> -->", an_object("dog").replace("<object>", '<object id="1">'), False),
        (an_object(more=f"<part><name>paw</name><difficult>1</difficult>{BOX}</part>"), an_object("dog"), False),
    ],
    ids=["two flags", "two names", "split text", "counts that cancel", "part"],
)
def test_a_field_never_passes_to_another_object_or_file(tmp_path, monkeypatch, batch_files, first, second, difficult):
    monkeypatch.setattr(voc, "BATCH_FILES", batch_files)
    write(tmp_path / "a.xml", annotation("<filename>x.jpg</filename><filename>y.jpg</filename>", first))
    write(tmp_path / "b.xml", annotation(second))
    dataset = Dataset.load(tmp_path)
    assert rows(dataset) == [("a", "cat", [1, 2, 4, 6], difficult), ("b", "dog", [1, 2, 4, 6], False)]
    assert dataset.file_names == ["x.jpg", None]


def test_a_comment_does_not_move_an_object_to_another_file(tmp_path):
    write(tmp_path / "a.xml", annotation("<!-- <object> -->"))
    write(tmp_path / "b.xml", annotation(an_object().replace("<object>", '<object id="1">')))
    assert rows(Dataset.load(tmp_path)) == [("b", "cat", [1, 2, 4, 6], False)]


NESTED_ENTITIES = '<!ENTITY e0 "cat">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (annotation(an_object(more="\n" + BOX)), "line 2: the object has a second bndbox"),
        (annotation("<objects>\n", an_object(), "</objects>"), "line 2: the object is within <objects>"),
        (annotation(an_object()).replace(">5<", ">5,5<"), "line 1: .*xmax is '5,5'"),
        (annotation(an_object()).replace(">1<", ">-1e308<").replace(">5<", ">1e308<"), "line 1: .* finite"),
        (annotation(an_object("café")).encode("cp1252"), "line 1: not valid XML: .*encoding"),
        (annotation().encode("utf-16")[:-1], "not valid utf-16"),
        (f"<!DOCTYPE a [{NESTED_ENTITIES}]>" + annotation(an_object("&e12;")), "line 1: .*entity"),
    ],
    ids=["two boxes", "wrapped", "decimal comma", "overflow", "code page", "cut short", "nested entities"],
)
def test_voc_errors_name_their_cause(tmp_path, text, message):
    write(tmp_path / "a.xml", annotation(an_object()))
    write(tmp_path / "b.xml", text)
    with pytest.raises(InvalidAnnotation, match=r"b\.xml: " + message):
        Dataset.load(tmp_path)


def test_forms_of_a_voc_split(tmp_path):
    for stem in ("IMG", "IMG (2)", "b", "c", "é", "left out"):
        write(tmp_path / f"annotations/{stem}.XML", annotation())
    write(tmp_path / "imagesets/main/Val.TXT", decomposed("# Some\r\nIMG (2)\r\nb  -1\r\nJPEGImages\\C.jpg\r\né 1\r\n"))
    assert Dataset.load(tmp_path, split="val").image_ids == ("IMG (2)", "b", "c", "é")
    write(tmp_path / "imagesets/main/train.txt", "IMG (3)")
    with pytest.raises(InvalidAnnotation, match=r"it lists 'IMG \(3\)'"):
        Dataset.load(tmp_path, split="train")
    with pytest.raises(InvalidAnnotation, match=r"there is no test\.txt; pass as split one of Val, train"):
        Dataset.load(tmp_path, split="test")


# DOTA


def test_forms_of_a_dota_label(tmp_path):
    endings = ["ship", "storage tank\t2", "storage tank", "A380 1", "747 0"]
    write(tmp_path / "a.txt", "acquisition dates:None\n" + "".join(f"{CORNERS}  {ending} \r\n" for ending in endings))
    labels = [(name, is_difficult) for _, name, _, is_difficult in rows(Dataset.load(tmp_path))]
    assert labels == [("ship", False), ("storage tank", True), ("storage tank", False), ("A380", True), ("747", False)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{CORNERS} ship 0".replace(" ", ","), "spaces between"),
        (f"{CORNERS} ship 0".replace("5", "5,5"), "'5,5' is not a number"),
        (f"{CORNERS} bâteau 0", "save the file as UTF-8"),
    ],
)
def test_dota_errors_name_their_cause(tmp_path, line, message):
    write(tmp_path / "a.txt", f"\n{line}".encode("cp1252"))
    with pytest.raises(InvalidAnnotation, match=r"a\.txt: line 2: .*" + message):
        Dataset.load(tmp_path)


def test_no_file_of_results_by_class_is_doubled_or_dropped_in_silence(tmp_path):
    labels = write(tmp_path / "labelTxt/a.txt", f"{CORNERS} ship\n{CORNERS} plane").parent
    for stem in ("comp4_det_val_ship", "comp4_det_val_plane", "car"):
        results = write(tmp_path / f"results/{stem}.txt", "a 0.9 1 2 5 8").parent
    with pytest.raises(InvalidAnnotation, match=r"car\.txt: it is not named for a class"):
        evaluate(labels, results)
    write(results / "car.txt", "A note")
    assert evaluate(labels, results).metrics["AP"] == pytest.approx(1)
    write(results / "comp3_det_val_ship.txt", "a 0.9 1 2 5 8")
    with pytest.raises(InvalidAnnotation, match="for the same class"):
        evaluate(labels, results)
