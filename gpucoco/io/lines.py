"""Reads many small text files, as rows that know their file and line."""

from __future__ import annotations

import importlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco.atomic import cached_property
from gpucoco.backend import starts
from gpucoco.backend.cpu import thread_count
from gpucoco.data.batches import Detections
from gpucoco.errors import InvalidAnnotation
from gpucoco.io import limits
from gpucoco.profiling import report_progress

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Windows would otherwise change line ends, even in UTF-16.
_FIRST_READ_BYTES = 1 << 14
_FILES_AT_A_TIME = 32
_BATCH_BYTES = 1 << 19  # A thread parses about so much text at a time.
_MOST_QUICK_COLUMNS = 1024  # Arrow takes kilobytes for each column.
_MOST_QUICK_WORDS = 8
_NUMBER = re.compile(r"[-+]?([.,]?\d[-+.,\deE]*|(?i:nan|inf))")
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


def is_number(word: str) -> bool:
    """Whether a word is meant as a number, well written or not."""
    return bool(_NUMBER.fullmatch(word))


def read_bytes(path: str, first: int | None = None) -> bytes:
    """A whole file, or at most its `first` bytes. For a small file this takes half the time of `open`."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        start = os.read(descriptor, first or _FIRST_READ_BYTES)
        if first or not (more := os.read(descriptor, 1)):
            return start
        limits.check_size(os.fstat(descriptor).st_size, path)
        with open(descriptor, "rb", 0, closefd=False) as file:
            return b"".join((start, more, file.readall()))
    finally:
        os.close(descriptor)


def read_text(path: str) -> str:
    """A file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Other bytes become U+FFFD. They do no harm in a comment, so it is for the caller to `check_decoded` what it uses.
    """
    return _decoded(read_bytes(path))


def check_decoded(text: str, where: str) -> None:
    """Refuses text from a file in a local code page, since nothing says which one that is."""
    if _UNDECODED in text:
        raise InvalidAnnotation(f"{where}: {text[:60]!r} is not UTF-8 or UTF-16 text; save the file as UTF-8")


def read_list(path: str) -> list[str]:
    """The entries of a file that has one on each line. A name may begin with "#", so a comment begins with "# "."""
    entries = []
    for number, entry in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if entry and not entry.startswith("# "):
            check_decoded(entry, f"{path}: line {number}")
            entries.append(entry)
    return entries


def _decoded(data: bytes) -> str:
    return data.decode("ascii" if data.isascii() and 0 not in data else json.detect_encoding(data), "replace")


def _count_lines(data: bytes) -> int:
    if len(data) < 4096:  # NumPy is four times as quick, but slow to start.
        return data.count(b"\n")
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


class _Rows(NamedTuple):
    texts: list[str]
    file: NDArray[np.intp]  # The position of each row's file.
    line: NDArray[np.intp]  # In that file, from 1.


class Table(NamedTuple):
    """Rows as numbers, and words. Few rows differ in their words, so those are listed once."""

    numbers: NDArray[np.float64]  # [N, W]
    texts: list[str]  # The words of a row, with spaces between.
    kind: NDArray[np.intp]  # [N]: each row's position in `texts`.


def _parse(text: bytearray, words: slice) -> Any:
    """Arrow's table of tidy lines, or None."""
    arrow = importlib.import_module("pyarrow")
    csv = importlib.import_module("pyarrow.csv")
    if not text.isascii() or (width := 1 + text.count(b" ", 0, text.index(b"\n"))) > _MOST_QUICK_COLUMNS:
        return None
    names = list(map(str, range(width)))
    if len(names[words]) > _MOST_QUICK_WORDS:
        return None
    types = dict.fromkeys(names, arrow.float64())
    types |= dict.fromkeys(names[words], arrow.dictionary(arrow.int32(), arrow.string()))
    try:
        return csv.read_csv(
            arrow.BufferReader(text),
            csv.ReadOptions(column_names=names, use_threads=thread_count() > 1),
            csv.ParseOptions(delimiter=" ", quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, null_values=[]),
        )
    except arrow.ArrowInvalid:
        return None


def _distinct_words(columns: Sequence[Any]) -> tuple[list[str], NDArray[np.intp]]:
    """`Table.texts` and `Table.kind` of Arrow's dictionary columns."""
    coded = columns[-1].combine_chunks()
    words = coded.dictionary.to_pylist()
    word = np.from_dlpack(coded.indices).astype(np.intp)
    if len(columns) == 1:
        return words, word
    texts, kind = _distinct_words(columns[:-1])
    pairs, kind = np.unique(kind * len(words) + word, return_inverse=True)
    return [f"{texts[pair // len(words)]} {words[pair % len(words)]}" for pair in pairs.tolist()], kind


class Lines:
    """The lines of some text files as one list of rows, without blank lines, comments and headers."""

    def __init__(self, paths: Sequence[str], headers: tuple[str, ...] = ()) -> None:
        self.paths = paths
        self._skipped = ("#", *headers)
        self._contents: list[bytes] = []

    def _files(self) -> Iterator[bytes]:
        """The files' contents. Each is read once, when it is first needed."""
        yield from self._contents
        for first in range(len(self._contents), len(self.paths), _FILES_AT_A_TIME):
            contents = list(map(read_bytes, self.paths[first : first + _FILES_AT_A_TIME]))
            self._contents += contents
            report_progress(len(self._contents), len(self.paths))
            yield from contents

    @cached_property
    def _rows(self) -> _Rows:
        by_file = [_decoded(data).splitlines() for data in self._files()]
        first_lines = starts(list(map(len, by_file)))
        lines = list(map(str.strip, itertools.chain.from_iterable(by_file)))
        skipped = self._skipped
        is_row = [line != "" and not line.startswith(skipped) for line in lines]
        positions = np.flatnonzero(np.frombuffer(bytes(is_row), np.bool_))
        file = np.searchsorted(first_lines, positions, side="right") - 1
        rows = _Rows(list(itertools.compress(lines, is_row)), file, positions - first_lines[file] + 1)
        if not all(map(str.isascii, rows.texts)):
            for row, text in enumerate(rows.texts):
                if _UNDECODED in text:
                    check_decoded(text, f"{self.paths[file[row]]}: line {rows.line[row]}")
        return rows

    @property
    def rows(self) -> list[str]:
        """[N]: the text of each row."""
        return self._rows.texts

    @cached_property
    def file(self) -> NDArray[np.intp]:
        """[N]: the position in `paths` of each row's file."""
        return self._rows.file

    def _parsed(self, words: slice) -> tuple[list[Any], list[int]]:
        """`_parse` of the files in batches, and their numbers of lines. Opening headers and comments are left out."""
        from concurrent.futures import ThreadPoolExecutor

        skipped = tuple(map(str.encode, self._skipped))
        opening: Any = re.compile(rb"(?:(?:%b)[ -~]*\r?\n)*" % b"|".join(map(re.escape, skipped))).match
        threads = thread_count()
        counts = []
        batch = bytearray()
        earlier = []
        with ThreadPoolExecutor(threads) as pool:  # Batches are parsed while the next are read.
            for data in self._files():
                body = data[opening(data).end() :] if data.startswith(skipped) else data
                body = body if body[-1:] in b"\n" else body + b"\n"
                counts.append(_count_lines(body))
                batch += body
                if threads > 1 and len(batch) > _BATCH_BYTES:
                    earlier.append(pool.submit(_parse, batch, words))
                    batch = bytearray()
            last = [_parse(batch, words)] if batch else []
        return [part.result() for part in earlier] + last, counts

    def table(self, words: slice = slice(0)) -> Table | None:
        """The quick route, for files as programs write them. The columns in `words` are text, and the rest numbers.

        It gives None unless every line is a row of as many columns as the first, in ASCII and with single spaces
        between. Only `rows` can then say what is wrong, if anything is.
        """
        tables, counts = self._parsed(words)
        if not tables or any(table is None or table.shape[1] != tables[0].shape[1] for table in tables):
            return None
        table = importlib.import_module("pyarrow").concat_tables(tables)
        if len(table) != sum(counts):  # A carriage return ends a line too.
            return None
        texts, kind = _distinct_words(columns) if (columns := table.columns[words]) else ([], np.empty(0, np.intp))
        if any("" in text.split(" ") or not text.isprintable() or text.startswith(self._skipped) for text in texts):
            return None
        table = table.drop_columns(table.column_names[words])
        numbers = np.empty(table.shape)
        first = 0
        for batch in table.to_batches():
            for position, column in enumerate(batch.columns):
                numbers[first : first + len(batch), position] = np.from_dlpack(column)
            first += len(batch)
        if np.isnan(numbers).any():  # Arrow has more spellings of NaN than NumPy.
            return None
        self.file = np.arange(len(counts)).repeat(counts)
        return Table(numbers, texts, kind)

    def are_plain(self) -> bool:
        """Whether the files have no comments, and are not in UTF-16 or UTF-32."""
        return not any(b"#" in data or 0 in data for data in self._files())

    def locate(self, row: int) -> tuple[str, int]:
        """A row's file, and its line there, counted from 1."""
        file = self.file[row]
        if "_rows" in vars(self):
            return self.paths[file], int(self._rows.line[row])
        # On the quick route, the rows are a file's last lines.
        later_rows = int(np.searchsorted(self.file, file, side="right")) - row - 1
        return self.paths[file], len(self._contents[file].splitlines()) - later_rows

    def error(self, row: int, problem: str) -> InvalidAnnotation:
        """An error that names a row's file and line."""
        path, line = self.locate(row)
        return InvalidAnnotation(f"{path}: line {line}: {problem}")

    def refuse(self, is_bad: NDArray[np.bool_] | np.bool_, problem: str) -> None:
        """Raises the problem, with the row's text, for the first row that is bad."""
        if is_bad.any():
            row = int(is_bad.argmax())
            raise self.error(row, f"{self.rows[row][:60]!r} {problem}")

    def numbers(self, texts: Sequence[str], first: int | None = None) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """The numbers in a part of each row, or only its `first` ones, as a flat array; and [N]: how many each has."""
        if not texts:
            return np.empty(0), np.empty(0, np.intp)
        try:
            table = np.loadtxt(texts, np.float64, comments=None, usecols=range(first) if first else None, ndmin=2)
            return table.ravel(), np.full(len(texts), table.shape[1])
        except ValueError:  # The rows differ in length, or one has a word that is no number.
            pass
        arrays = []
        for row, text in enumerate(texts):
            try:
                arrays.append(np.array(text.split()[:first], np.float64))
            except ValueError as error:
                word = str(error).rpartition(": ")[2][:40]
                raise self.error(row, f"{word} is not a number; write numbers as 0.5, with spaces between") from None
        return np.concatenate(arrays), np.fromiter(map(len, arrays), np.intp, len(arrays))

    def all_numbers(self) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """`numbers` of the whole rows, by the quick route if they are tidy."""
        if (tidy := self.table()) is None:
            is_named = np.array([row[0].isalpha() for row in self.rows], np.bool_)
            self.refuse(is_named, "must begin with a class index, which is a whole number from 0")
            return self.numbers(self.rows)
        return tidy.numbers.ravel(), np.full(*tidy.numbers.shape)


@dataclass(kw_only=True, eq=False, repr=False)
class TextDetections(Detections):
    """Detections whose errors name the file and the line that a row came from."""

    lines: Lines
    has_class_indices: bool = False  # Its categories are then positions in a model's list of classes.

    def record_name(self, row: int) -> str:
        path, line = self.lines.locate(row)
        return f"{os.path.basename(path)}: line {line}"
