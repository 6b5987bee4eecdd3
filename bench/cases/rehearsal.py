"""Cases small enough for the emulated GPU, on which validate_gpu.py is rehearsed."""

import functools

from bench.cases.analysis import compare
from bench.cases.masks import dense
from bench.cases.raw_masks import FORMS, raw
from gpucoco.synthetic import Shape

CASES = {
    "compare/small-few-draws": functools.partial(compare, "small", draws=16),
    "masks/dense-small": functools.partial(dense, Shape(3, 5, 4.0, 10)),
    **{f"raw-masks/{form}-small": functools.partial(raw, form, (480, 640), 3, per_image=10) for form in FORMS},
}
