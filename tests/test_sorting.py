"""The backends' stable order against NumPy's, at sizes that reach every branch of the CPU's threaded sort."""

import numpy as np
import pytest

from gpucoco.backend import backend_for, index_key, score_key

pytestmark = pytest.mark.kernels

SCORES = {
    "float32": lambda rng, n: rng.random(n, np.float32).astype(np.float64),
    "float64": lambda rng, n: rng.normal(size=n),
    "few": lambda rng, n: rng.choice([-0.0, 0.0, 0.1, 0.1 + 2**-50, 1e300], n),
    "equal": lambda rng, n: np.ones(n),
    "descending": lambda rng, n: np.linspace(1, 0, n),
}


@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize(("rows", "segments"), [(0, 3), (11, 2), (700, 5), (90_000, 1), (90_000, 3), (90_000, 70_000)])
def test_order_is_lexsort(device, scores, rows, segments, monkeypatch):
    monkeypatch.setenv("GPUCOCO_NUM_THREADS", "3")
    rng = np.random.default_rng(rows)
    score, other = SCORES[scores](rng, rows), rng.integers(-50, 50, rows, np.int32)
    segment = rng.integers(-(segments > 1), segments, rows, np.int32)
    segment = np.sort(segment.view(np.uint32)).view(np.int32) if scores == "few" else segment
    backend = backend_for(device)
    with backend.active():
        keys = {
            "segment": (index_key(backend.upload(segment), segments), segment.view(np.uint32)),
            "score": (score_key(backend.upload(score), wide=scores != "float32"), -score),
            "other": (index_key(backend.upload(other), None), other),
        }
        for names in (["segment", "score", "other"], ["segment", "other", "score"], ["score"]):
            order = backend.download(backend.order([keys[name][0] for name in names], rows))
            expected = np.lexsort([keys[name][1] for name in reversed(names)])
            wanted = np.count_nonzero(segment >= 0) if "segment" in names else rows
            np.testing.assert_array_equal(order[:wanted], expected[:wanted])
            np.testing.assert_array_equal(np.sort(order[wanted:]), np.sort(expected[wanted:]))
