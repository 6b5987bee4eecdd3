"""Writing files so that a reader, or a crash, never sees half of one."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def naming(path: PathLike, *aliases: Path) -> Iterator[None]:
    """Puts `path` into the system's errors that name no file, as a full disk's do, or that name one of its aliases."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, *map(str, aliases)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _open_in_place(path: PathLike) -> BinaryIO | None:
    """Opens what must not be replaced: the log that stdout or stderr goes to, a pipe, or a device."""
    for descriptor in (1, 2):
        with suppress(OSError):  # The path may not exist yet, and the descriptor may be closed.
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return open(descriptor, "wb", closefd=False)
    return open(path, "wb") if os.path.exists(path) and not os.path.isfile(path) else None


def _hidden_beside(target: Path) -> Path:
    return target.with_name(f".{uuid.uuid4().hex}.part")


class Replacement:
    """New files that take the places of the old ones together, once the `with` block has ended without an error."""

    def __init__(self) -> None:
        self._drafts: list[tuple[PathLike, Path, Path]] = []  # Each has the path, its real file and a draft.

    def __enter__(self) -> Replacement:
        return self

    @contextmanager
    def open(self, path: PathLike) -> Iterator[BinaryIO]:
        target = Path(os.path.realpath(path))
        draft = _hidden_beside(target)
        with naming(path, draft):
            if stream := _open_in_place(path):
                with stream:
                    yield stream
                return
            self._drafts.append((path, target, draft))
            with draft.open("xb") as file:
                if target.exists():  # A private file stays private.
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._move_into_place()
        finally:
            for _path, _target, draft in self._drafts:
                with suppress(OSError):  # It was moved, or could not be made.
                    draft.unlink()

    def _move_into_place(self) -> None:
        """Of several files, each old one is set aside, so that a later failure can put it back."""
        old_files = []
        with ExitStack() as undo:
            for path, target, draft in self._drafts:
                with naming(path, draft, target):
                    if not target.exists():
                        undo.callback(target.unlink, missing_ok=True)
                    elif len(self._drafts) > 1:
                        old_files.append(target.replace(_hidden_beside(target)))
                        undo.callback(old_files[-1].replace, target)
                    draft.replace(target)
            undo.pop_all()
        for old_file in old_files:
            old_file.unlink()


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block has ended without an error."""
    with Replacement() as replacement, replacement.open(path) as file:
        yield file
