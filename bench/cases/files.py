"""From files on disk to the summary figures: in this process, and as a whole command with its start-up."""

import functools
import json

import gpucoco
from bench import peers
from bench.harness import Case
from bench.workloads import workload
from gpucoco import synthetic


def write_results(work, setting):
    """As `json.dump` writes float32 values: up to 17 digits each."""
    path, rows = setting.folder / "dt.json", len(work.results["score"])
    with path.open("w") as file:
        for at in range(0, rows, 100_000):
            records = synthetic.as_records({name: column[at : at + 100_000] for name, column in work.results.items()})
            file.write((", " if at else "[") + json.dumps(records)[1:-1])
        file.write("]")
    return path


def peer_stats(peer, truth, results, caps):
    return peers.score(
        peer, peers.load_truth(peer, truth), results.read_bytes() if peer == "vernier" else str(results), caps
    )


def files(name, setting):
    work = workload(name, setting.seed)
    truth, results = peers.write_truth(work.truth, setting), write_results(work, setting)
    return Case(
        ours=lambda: gpucoco.evaluate(truth, results, work.params, device=setting.device).stats,
        peers={peer: functools.partial(peer_stats, peer, truth, results, work.caps) for peer in setting.peers},
        target=1,
    )


CASES = {f"files/{name}": functools.partial(files, name) for name in ("small", "coco", "rfdetr")}
