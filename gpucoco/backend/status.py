"""Reads the `Status` of status.cuh, in which kernels report what they found in a batch."""

from __future__ import annotations

import collections
import types
from typing import Any

from gpucoco.backend.source import enum, struct

_named_tuple: Any = collections.namedtuple  # mypy cannot follow one whose fields are not written out.
Status = _named_tuple("Status", [field.name for field in struct("Status")])
Note = types.SimpleNamespace(**enum("Note"))
_FAULT_NAMES = {code: name for name, code in enum("Fault").items()}


def decode_fault(word: int) -> tuple[str, int]:
    """The fault's name and record, from a nonzero word that `report_fault` wrote."""
    record, code = divmod(~word % 2**62, 256)
    return _FAULT_NAMES[code], record
