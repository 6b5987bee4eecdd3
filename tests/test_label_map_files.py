"""Label maps as PNG files, and the commands `semantic` and `panoptic`."""

import json
import struct
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpucoco
from gpucoco.cli import main, outputs
from gpucoco.label_maps import files
from tests.label_map_scenes import confusion, panoptic_scene, patches, write_panoptic

RNG = np.random.default_rng(0)
MAPS = {side: [patches(RNG, (9 + n, 14), range(4)).astype(np.uint8) for n in range(40)] for side in ("true", "found")}
EXPECTED = confusion(MAPS["found"], MAPS["true"], 5)
SEMANTIC = ["semantic", "true", "found", "--num-classes", "5"]
PANOPTIC = ["panoptic", "gt.json", "dt.json"]


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side, maps in MAPS.items():
        Path(side, "city").mkdir(parents=True)
        for number, labels in enumerate(maps):
            Image.fromarray(labels).save(f"{side}/city/{number}.png")
    write_panoptic(tmp_path, *panoptic_scene(1))


def with_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette([200, 0, 0, 0, 9, 0, 7, 7, 7, 1, 2, 3])
    return image


@pytest.mark.parametrize(
    "saved",
    [
        with_palette,
        lambda labels: Image.fromarray(labels.astype(np.uint16)),
        *(lambda labels, mode=mode: Image.fromarray(labels).convert(mode) for mode in ("RGB", "RGBA", "LA")),
    ],
)
def test_each_kind_of_png_gives_the_same_counts(saved):
    for number, labels in enumerate(MAPS["found"]):
        Path(f"found/city/{number}.png").unlink()
        saved(labels).save(f"found/city/{number}.PNG")
    Path("found/city/._0.png").write_bytes(b"a resource fork")
    summary = gpucoco.evaluate_semantic("true", "found", 5)
    assert np.array_equal(summary.confusion, EXPECTED)
    assert summary.image_ids[:2] == ["city/0", "city/1"]


def test_a_folder_is_read_once_whatever_links_to_it():
    for side in MAPS:
        Path(side, "city", "again").symlink_to("..")
    assert np.array_equal(gpucoco.evaluate_semantic("true", "found", 5).confusion, EXPECTED)


def test_a_png_of_one_bit_has_labels_0_and_1():
    for number, labels in enumerate(MAPS["found"]):
        Image.fromarray(labels > 1).save(f"found/city/{number}.png")
    expected = confusion([labels // 2 for labels in MAPS["found"]], MAPS["true"], 5)
    assert np.array_equal(gpucoco.evaluate_semantic("true", "found", 5).confusion, expected)


@pytest.mark.parametrize(
    ("levels", "is_doubtful"),
    [([3, 0, 1, 2], True), ([0, 1, 4, 255], True), ([0, 1, 2, 3, 0, 0], False), ([0, 85, 170, 255], False)],
)
def test_a_palette_of_other_labels_is_warned_of(levels, is_doubtful):
    image = Image.fromarray(MAPS["found"][3])
    image.putpalette(np.repeat(levels, 3).tolist())
    image.save("found/city/3.png")
    with pytest.warns(gpucoco.EvalWarning, match=r"3\.png, are read by index") if is_doubtful else nullcontext():
        summary = gpucoco.evaluate_semantic("true", "found", 5, ignore_label=255)
    assert np.array_equal(summary.confusion, EXPECTED)


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_panoptic_ids_are_colours_however_they_are_stored(mode):
    expected = gpucoco.evaluate_panoptic("gt.json", "dt.json").metrics
    for path in Path("dt").iterdir():
        with Image.open(path) as image:
            converted = image.convert(mode, palette=Image.Palette.ADAPTIVE)
        converted.save(path)
    assert gpucoco.evaluate_panoptic("gt.json", "dt.json").metrics == expected


def test_the_semantic_command(device, capsys):
    assert main([*SEMANTIC, "--json", "--per-class", "--require", "mIoU>0.9", "--device", device]) == 3
    printed = json.loads(capsys.readouterr().out)
    assert printed["metrics"]["pAcc"] == EXPECTED.trace() / EXPECTED.sum()
    assert (printed["mean_over"], printed["classes_in_mean"], printed["images"]) == ("either", 4, 40)
    assert [row["target"] for row in printed["per_class"]] == EXPECTED.sum(axis=1).tolist()
    assert printed["failed"] == [f"mIoU>0.9 is required, but mIoU is {printed['metrics']['mIoU']}"]
    assert main([*SEMANTIC, "--per-class", "--class-names", "sky,road,car,tree,ufo", "--require", "pAcc>0"]) == 0
    text = capsys.readouterr().out
    assert f"mIoU  = {printed['metrics']['mIoU']:.3f}" in text
    assert "4 of 5 classes that occur in the ground truth or the predictions" in text
    assert "tree" in text
    assert "ufo" not in text


@pytest.mark.parametrize("boundary", [False, True])
def test_the_panoptic_command(capsys, boundary):
    expected = gpucoco.evaluate_panoptic("gt.json", "dt.json", boundary=boundary)
    Path("dt").rename("elsewhere")
    command = [*PANOPTIC, "--dt-folder", "elsewhere", *["--boundary"] * boundary]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"] == expected.metrics
    assert main([*command, "--per-class", "--require", "PQ_things>=1"]) == 3
    assert capsys.readouterr().out.startswith(f"{expected}\n\ncategory_id")
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--require", "AP>0.1"])


def cut_short(path, length=50):
    Path(path).write_bytes(Path(path).read_bytes()[:length])


def save_16_bits(path, channels):
    """As OpenCV saves uint16 [9, 14, channels], which Pillow cannot."""
    header = struct.pack(">IIBBBBB", 14, 9, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress((b"\0" + b"\0\1" * 14 * channels) * 9), b"IEND"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def save_as_transparency(path, channels):
    labels = MAPS["found"][0]
    Image.fromarray(np.dstack([0 * labels] * (channels - 1) + [labels])).save(path)


def edit_json(path, change):
    document = json.loads(Path(path).read_text())
    change(document)
    Path(path).write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("command", "spoil", "message"),
    [
        (SEMANTIC, lambda: Path("found/city/3.png").unlink(), "3.png has no file of its name in found"),
        (SEMANTIC, lambda: Path("true/city/3.png").unlink(), "3.png has no file of its name in true"),
        (SEMANTIC, lambda: Image.new("L", (14, 9), 255).save("true/city/0.png"), "pass --ignore-label 255"),
        (SEMANTIC, lambda: Image.new("L", (9, 14)).save("found/city/0.png"), "image 'city/0': it is 14 high"),
        (SEMANTIC, lambda: Image.new("RGB", (14, 9), "red").save("found/city/0.png"), "0.png: it has colours"),
        (SEMANTIC, lambda: Image.new("L", (14, 9)).save("found/city/0.png", "JPEG"), "0.png: it is no readable PNG"),
        (SEMANTIC, lambda: cut_short("found/city/7.png"), "7.png: "),
        (SEMANTIC, lambda: cut_short("found/city/7.png", 20), "7.png: it is no readable PNG"),
        (SEMANTIC, lambda: save_16_bits("found/city/0.png", 2), "0.png: it has several channels of 16 bits"),
        (SEMANTIC, lambda: save_16_bits("found/city/0.png", 3), "0.png: it has several channels of 16 bits"),
        (PANOPTIC, lambda: save_16_bits("dt/0.png", 4), "0.png: it has several channels of 16 bits"),
        (SEMANTIC, lambda: save_as_transparency("found/city/0.png", 2), "0.png: only its transparency varies"),
        (SEMANTIC, lambda: save_as_transparency("found/city/0.png", 4), "0.png: only its transparency varies"),
        (SEMANTIC, lambda: Path("found").rename("lost"), "found"),
        (PANOPTIC, lambda: Path("dt").rename("lost"), "its PNGs must be in dt"),
        (PANOPTIC, lambda: Path("dt/1.png").unlink(), "1.png"),
        (PANOPTIC, lambda: Path("dt.json").write_text("[]"), "must be COCO's panoptic JSON"),
        (
            PANOPTIC,
            lambda: edit_json("dt.json", lambda own: own["annotations"].pop(0)),
            "lacks 1 of the ground truth's",
        ),
        (
            PANOPTIC,
            lambda: edit_json("gt.json", lambda own: own.pop("categories")),
            "gt.json: there must be categories",
        ),
        (PANOPTIC, lambda: edit_json("gt.json", lambda own: own["annotations"][2].clear()), "annotation 2 must have"),
    ],
)
def test_a_bad_file_is_named(capsys, command, spoil, message):
    spoil()
    assert main(command) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert message in printed.err


def test_no_file_is_passed_over_in_silence():
    Path("found/city/3.jpg").touch()
    with pytest.warns(gpucoco.EvalWarning, match=r"3\.jpg"):
        gpucoco.evaluate_semantic("true", "found", 5)
    edit_json("gt.json", lambda own: own["annotations"].pop())
    with pytest.warns(gpucoco.EvalWarning, match="1 image"):
        gpucoco.evaluate_panoptic("gt.json", "dt.json")


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(files, "MOST_FILE_PIXELS", 600)
    with pytest.raises(gpucoco.InvalidAnnotation, match="over 600 pixels"):
        gpucoco.evaluate_semantic("true", "found", 5)


def test_a_terminal_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(outputs, "QUIET_SECONDS", 0)
    monkeypatch.setattr(outputs, "REDRAW_SECONDS", 0)
    assert main(SEMANTIC) == 0
    assert "read label maps  50%" in capsys.readouterr().err
