"""Reads the status words of status.cuh."""

from __future__ import annotations

from collections.abc import Sequence

from gpucoco.backend.source import enum

_FAULT_NAMES = {code: name for name, code in enum("Fault").items()}


def first_fault(words: Sequence[int]) -> tuple[str, int] | None:
    """The name and the record of the earliest fault of either kind in downloaded status words."""
    word = max(words[0], words[1])
    return decode_fault(int(word)) if word else None


def decode_fault(word: int) -> tuple[str, int]:
    """The fault's name and record, from a nonzero word that `report_fault` wrote."""
    record, code = divmod(~word % 2**62, 256)
    return _FAULT_NAMES[code], record
