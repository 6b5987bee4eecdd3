"""Reads the status words of status.cuh."""

from __future__ import annotations

from gpucoco.backend.source import enum

_FAULT_NAMES = {code: name for name, code in enum("Fault").items()}


def decode_fault(word: int) -> tuple[str, int]:
    """The fault's name and record, from a nonzero word that `report_fault` wrote."""
    record, code = divmod(~word % 2**62, 256)
    return _FAULT_NAMES[code], record
