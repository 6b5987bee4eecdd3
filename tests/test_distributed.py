"""Real processes under torchrun: 11 images over 3 ranks."""

import pickle

import numpy as np
import pytest

from tests.oracle import assert_matches_reference, reference
from tests.torchrun import torchrun

torch = pytest.importorskip("torch")
worker = pytest.importorskip("tests.distributed_worker")


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_every_rank_gets_the_single_process_result_or_the_error(tmp_path, backend):
    ranks = 3 if backend == "gloo" else min(3, torch.cuda.device_count())
    torchrun(ranks, "-m", "tests.distributed_worker", tmp_path, backend)
    expected = reference(worker.TRUTH, worker.RESULTS)
    for rank in range(ranks):
        seen = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert len(seen["summaries"]) == 4
        for summary in seen["summaries"]:
            assert_matches_reference(summary, expected)
        assert (seen["confusion"] == 6 * np.eye(len(worker.IDS))).all()
        assert seen["bad update"][0] == ("InvalidAnnotation" if rank == ranks - 1 else "RankFailed")
        assert "5000" in seen["bad update"][1]
        assert seen["finalized"][0] == ("InvalidConfig" if rank == 0 else "RankFailed")
        assert ranks == 1 or seen["other params"][0] == "PartialParamsMismatch"


def test_without_a_process_group():
    summary = worker.gpucoco.distributed.snapshot(worker.fed(worker.TRUTH, worker.IDS, "cpu"))
    assert_matches_reference(summary, reference(worker.TRUTH, worker.RESULTS))
