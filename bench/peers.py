"""Each peer on its best route from loaded ground truth and results to the summary figures."""

import contextlib
import fnmatch
import functools
import importlib
import importlib.metadata
import io

import numpy as np

from bench.agreement import Agreement, summary_figures
from bench.harness import Case, Check
from bench.workloads import as_json
from gpucoco.backend.cpu import thread_count

# distribution: (module with COCO, module with the evaluator, its class)
COCO_STYLE = {
    "ultrafast-pycocotools": ("ultrafast_pycocotools", "ultrafast_pycocotools", "COCOeval"),
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
    "faster-coco-eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
}
# (peer, cases, reason). The whole matrix could not finish in reasonable time with these.
TOO_SLOW = (
    (
        "vernier",
        ("stream-1*/rfdetr", "stream-16/ten-times"),
        "its streaming takes over ten times hotcoco's, up to minutes",
    ),
    (
        "vernier",
        ("evaluate/many-classes", "*/ten-times"),
        "it is the slowest on the largest workloads, at over ten seconds a run",
    ),
    ("ultrafast-pycocotools", ("lvis/many-classes",), "it takes ten times as long as hotcoco"),
    ("hotcoco", ("compare/many-classes",), "its two evaluations and its draws would take minutes"),
)


def version(peer):
    """None if it is not installed."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(peer)


def left_out(case, wanted):
    """{peer: reason}, for those of the wanted peers that do not run in this case."""
    slow = {
        peer: reason
        for peer, patterns, reason in TOO_SLOW
        if peer in wanted and any(fnmatch.fnmatch(case, pattern) for pattern in patterns)
    }
    return slow | {peer: "it is not installed" for peer in wanted if not version(peer)}


def write_truth(truth, setting):
    path = setting.folder / "gt.json"
    path.write_bytes(as_json(truth))
    return path


def load_truth(peer, path, lvis=False):
    """From a file, since that is where some peers keep their compact form."""
    if peer == "vernier":
        from vernier.instance import CocoDataset

        return (CocoDataset.from_lvis_json if lvis else CocoDataset.from_json)(path.read_bytes())
    with contextlib.redirect_stdout(io.StringIO()):
        return importlib.import_module(COCO_STYLE[peer][0]).COCO(str(path))


def finish(evaluation):
    evaluation.accumulate()
    evaluation.summarize()
    return list(evaluation.stats)


def _curves(precision, scores, lvis):
    """As in the lvis package, our arrays for LVIS have no axis for its one cap."""
    return (precision[..., 0], scores[..., 0]) if lvis else (precision, scores)


def _score_with_vernier(truth, results, caps, iou_type, lvis, sigmas, curves):
    from vernier import _core

    options = {"parity_mode": "strict", "use_cats": True, "num_threads": thread_count()}
    if iou_type == "keypoints":
        options["sigmas"] = {1: list(sigmas)} if sigmas else {}  # They are given by category.
    if iou_type == "boundary":
        options["dilation_ratio"] = 0.02
    if not (lvis or curves):
        return getattr(_core, f"evaluate_{iou_type}_summary")(truth, results, max_dets=caps, **options).stats
    grid = getattr(_core, f"evaluate_{iou_type}_grid")(truth, results, max_dets_per_image=caps[-1], **options)
    accumulated = grid.accumulate(caps)
    if curves:
        return _curves(accumulated.precision, accumulated.scores, lvis)
    return accumulated.summarize_lvis(truth, caps).stats


def score(peer, truth, results, caps, iou_type="bbox", lvis=False, sigmas=None, curves=False):
    """The figures or, with `curves`, `precision` and `scores`.

    `results` is whatever the peer reads: an [N, 7] array, records, or for vernier per-image arrays.
    """
    if peer == "vernier":
        return _score_with_vernier(truth, results, caps, iou_type, lvis, sigmas, curves)
    _, module, name = COCO_STYLE[peer]
    options = {"lvis_style": True} if lvis else {}
    evaluation = getattr(importlib.import_module(module), name)(truth, truth.loadRes(results), iou_type, **options)
    evaluation.params.maxDets = caps
    if sigmas:
        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
    evaluation.evaluate()
    figures = finish(evaluation)
    return _curves(evaluation.eval["precision"], evaluation.eval["scores"], lvis) if curves else figures


def contenders(setting, truth, results, caps, iou_type="bbox", lvis=False, sigmas=None, only=None):
    """{peer: job}, with the ground truth already loaded. `results(peer)` is called inside the timing."""
    path = write_truth(truth, setting)

    def job(peer):
        loaded = load_truth(peer, path, lvis)
        return lambda curves=False: score(peer, loaded, results(peer), caps, iou_type, lvis, sigmas, curves)

    able = [peer for peer in setting.peers if peer in (only or setting.peers) and not (lvis and peer == "pycocotools")]
    return {peer: job(peer) for peer in able}


def curves_options(read_curves, jobs):
    """A Case's options for the second ratio. `read_curves` is our whole job, and gives `precision` and `scores`.

    They are compared with one peer's. That is vernier only if it is alone, since they need its slower route.
    """

    def with_curves():
        read_curves()  # The arrays are freed inside the timing, as a peer's are.

    checks = [
        Check(
            peer, read_curves, functools.partial(jobs[peer], curves=True), Agreement(f"{peer}'s precision and scores")
        )
        for peer in sorted(jobs, key=lambda peer: peer == "vernier")[:1]
    ]
    return {"with_curves": with_curves, "checks": checks}


def both_ratios(evaluate, jobs, caps, **options):
    """A case that times `evaluate`, which gives a Summary, to its figures and with its curves read too."""

    def read_curves():
        summary = evaluate()
        return summary.precision, summary.scores

    options |= curves_options(read_curves, jobs)
    return Case(lambda: evaluate().stats, jobs, summary_figures(caps), **options)
