"""The quick route through tidy text files gives what the general one gives, or declines."""

import numpy as np
import pytest

from gpucoco.io.lines import Lines
from tests.oracle import assert_same_bits

ODD_WORDS = ["", "#", "# a", "\t", "a\tb", "\r", "\r\n", "\n", "\x0c", "\x1c", "\0", "é", "\ufeff", '"1"', "1,5", "1_0"]
ODD_WORDS += ["nan", "-inf", "NA", "+1", ".5", "5.", "1e999", "1e-400", "0x10", "1e", "-0", "007", "1\t", "nan(1)"]


def lines_of(folder, texts):
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_bytes(text.encode())
    return [str(folder / f"{number}.txt") for number in range(len(texts))]


def assert_routes_agree(paths, named):
    """Returns whether the quick route took the files."""
    quick = Lines(paths)
    if (table := quick.table(words=slice(named))) is None:
        return False
    general = Lines(paths)
    numbers, counts = general.numbers([" ".join(row.split()[named:]) for row in general.rows])
    assert_same_bits(table.numbers, numbers.reshape(len(counts), -1))
    assert quick.file.tolist() == general.file.tolist()
    assert all(quick.locate(row) == general.locate(row) for row in (0, len(counts) - 1))
    assert not named or [table.texts[kind] for kind in table.kind] == [row.split()[0] for row in general.rows]
    return True


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_tidy_files_take_the_quick_route(tmp_path, named, ending):
    """The first file spans several of Arrow's blocks, the second is empty, and the third has no last line break."""
    values = np.random.default_rng(0).normal(size=(30_000, 5)) * [1, 1e-8, 1e20, 640, 1e-310]
    rows = [" ".join(map(repr, [number // 700, *row])) for number, row in enumerate(values.tolist())]
    texts = [ending.join([*rows[2:], ""]), "", ending.join(rows[:2])]
    assert assert_routes_agree(lines_of(tmp_path, texts), named)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("word", ODD_WORDS)
def test_an_odd_word_is_declined_or_read_alike(tmp_path, named, word):
    assert assert_routes_agree(lines_of(tmp_path, ["1 2 3\n", "4 5 6\n"]), named)
    for text in (f"{word} 5 6\n", f"{word}4 5 6\n", f"4 {word} 6\n", f"4 5 {word}", f"4 5 6{word}7 8 9\n", word):
        assert_routes_agree(lines_of(tmp_path, ["1 2 3\n", text]), named)
        assert_routes_agree(lines_of(tmp_path, [text, "1 2 3"]), named)


@pytest.mark.parametrize("word", ODD_WORDS)
def test_headers_and_several_words_are_declined_or_read_alike(tmp_path, word):
    tidy = "gsd:1\r\n# note\n1 2 van 0\n3 4 bus 1\n"
    texts = f"gsd:{word}\n5 6 bus 0\n", f"5 6 b{word} 0\n", f"5 6 {word} 0\n", f"5 6 bus {word}\n", "5 6 bus 0\ngsd:1\n"
    taken = 0
    for text in (*texts, "5 6 van 1"):
        quick, general = (Lines(lines_of(tmp_path, [tidy, text]), ("gsd:",)) for _ in range(2))
        if table := quick.table(words=slice(2, None)):
            taken += 1
            assert [table.texts[kind] for kind in table.kind] == [row.split(None, 2)[2] for row in general.rows]
            assert_same_bits(table.numbers.ravel(), general.numbers(general.rows, 2)[0])
            assert (quick.file.tolist(), quick.locate(1)[1]) == (general.file.tolist(), 4)
    assert taken


def test_batches_of_files_are_one_table_only_if_they_are_equally_wide(tmp_path, monkeypatch):
    monkeypatch.setattr("gpucoco.io.lines._BATCH_BYTES", 10)
    monkeypatch.setenv("GPUCOCO_NUM_THREADS", "2")
    texts = ["a 1\n", "b 2\na 3\n", "", "c 4\nb 5\nc 6\n", ""]
    assert assert_routes_agree(lines_of(tmp_path, [*texts, "d 7\na 8\n"]), named=True)
    assert not assert_routes_agree(lines_of(tmp_path, [*texts, "d 7 8\n"]), named=True)


def test_a_very_wide_line_is_declined_since_each_column_costs_kilobytes(tmp_path):
    assert not assert_routes_agree(lines_of(tmp_path, ["0.5 " * 100_000 + "1\n"]), named=False)
