"""Ids that have been through floating point. The JSON workers import this module, so it must not load NumPy."""

import math
from typing import Any

EXACT_FLOATS = 2**53
_EXACT_BELOW = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24, "float64": EXACT_FLOATS}


def exact_id(id: Any) -> Any:
    """2.0 is 2. A float too large to hold every digit of an id stays a float."""
    return int(id) if type(id) is float and id.is_integer() and abs(id) < EXACT_FLOATS else id


def exact_below(dtype: object) -> float:
    """Ids of this dtype, of any framework, are exact below this."""
    return _EXACT_BELOW.get(str(dtype).removeprefix("torch."), math.inf)
