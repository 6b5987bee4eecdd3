"""Each peer on its best route from loaded ground truth and results to the summary figures."""

import contextlib
import importlib
import io
import json

from gpucoco.backend.cpu import thread_count

# distribution: (module with COCO, module with the evaluator, its class)
COCO_STYLE = {
    "ultrafast-pycocotools": ("ultrafast_pycocotools", "ultrafast_pycocotools", "COCOeval"),
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
    "faster-coco-eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
}


def write_truth(truth, setting):
    path = setting.folder / "gt.json"
    path.write_text(json.dumps(truth))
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


def score(peer, truth, results, caps, iou_type="bbox", lvis=False):
    """`results` is whatever the peer reads: an [N, 7] array, records, or for vernier per-image arrays."""
    if peer == "vernier":
        from vernier import _core

        options = {"parity_mode": "strict", "use_cats": True, "num_threads": thread_count()}
        if lvis:
            grid = getattr(_core, f"evaluate_{iou_type}_grid")(truth, results, max_dets_per_image=caps[-1], **options)
            return grid.accumulate(caps).summarize_lvis(truth, caps).stats
        options |= {"sigmas": {}} if iou_type == "keypoints" else {}
        return getattr(_core, f"evaluate_{iou_type}_summary")(truth, results, max_dets=caps, **options).stats
    _, module, name = COCO_STYLE[peer]
    options = {"lvis_style": True} if lvis else {}
    evaluation = getattr(importlib.import_module(module), name)(truth, truth.loadRes(results), iou_type, **options)
    evaluation.params.maxDets = caps
    evaluation.evaluate()
    return finish(evaluation)


def contenders(setting, truth, results, caps, iou_type="bbox", lvis=False):
    """{peer: job}, with the ground truth already loaded. `results(peer)` is called inside the timing."""
    path = write_truth(truth, setting)

    def job(peer):
        loaded = load_truth(peer, path, lvis)
        return lambda: score(peer, loaded, results(peer), caps, iou_type, lvis)

    return {peer: job(peer) for peer in setting.peers if not (lvis and peer == "pycocotools")}
