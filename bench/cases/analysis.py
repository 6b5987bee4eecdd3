"""The analyses, from arrays to their figures. A note gives the ratio for the analysis alone, with matches in hand."""

import dataclasses
import functools
import importlib
import timeit

import numpy as np

import gpucoco
from bench import peers
from bench.agreement import Agreement, summed
from bench.cases.boxes import on_device
from bench.harness import Case, Check
from bench.workloads import workload
from gpucoco import synthetic
from gpucoco.backend.cpu import thread_count

SLICES = 8
PEER_DRAWS = 5  # hotcoco's 1,000 would take minutes


class Contest:
    """One workload. Each contender has a step that matches, and one that analyses the result."""

    def __init__(self, name, setting, **asked):
        self.work, self.setting = workload(name, setting.seed), setting
        self.params = dataclasses.replace(self.work.params, **asked)
        self.dataset, self.path = gpucoco.Dataset.load(self.work.truth), peers.write_truth(self.work.truth, setting)
        self.truth = functools.cache(lambda peer: peers.load_truth(peer, self.path))
        self._rows = setting.put(self.work.rows())
        self.detections = synthetic.as_detections(on_device(self.work.results, setting))

    def rows(self):
        return self.setting.fetch(self._rows)

    def ours(self, detections=None):
        evaluator = gpucoco.StreamingEvaluator(self.dataset, self.params)
        evaluator.update(detections or self.detections)
        return evaluator

    def loaded(self, peer, rows=None):
        truth, evaluator = self.truth(peer), importlib.import_module(peers.COCO_STYLE[peer][1]).COCOeval
        evaluation = evaluator(truth, truth.loadRes(self.rows() if rows is None else rows), "bbox")
        evaluation.params.maxDets = list(self.params.caps)
        return evaluation

    def evaluated(self, peer, rows=None):
        evaluation = self.loaded(peer, rows)
        evaluation.evaluate()
        return evaluation

    def vernier(self, truth=None, **options):
        evaluator = importlib.import_module("vernier.instance").Evaluator(max_dets=self.params.caps)
        return evaluator.evaluate(truth or self.truth("vernier"), self.rows(), num_threads=thread_count(), **options)

    def case(self, ours, theirs, agreement):
        """`theirs` is {peer: (match, analyse)}. `analyse` is None for a peer that cannot do the two apart."""
        theirs = {peer: steps for peer, steps in theirs.items() if peer in self.setting.peers}

        def alone(match, analyse):
            matched = match()
            first = timeit.timeit(lambda: analyse(matched), number=1)
            return min([first, *timeit.repeat(lambda: analyse(matched), number=1, repeat=2 if first < 0.5 else 0)])

        def notes(seconds):
            taken = alone(self.ours, ours)
            others = [alone(*steps) for steps in theirs.values() if steps[1]]
            return {"alone": f"{taken * 1e3:.1f} ms" + (f", {min(others) / taken:.1f}x" if others else "")}

        def whole(match, analyse):
            return (lambda: analyse(match())) if analyse else match

        return Case(whole(self.ours, ours), {peer: whole(*steps) for peer, steps in theirs.items()}, agreement, notes)

    def after_evaluate(self, peer, analyse):
        return {peer: (lambda: self.evaluated(peer), analyse)}


def tables(name, setting):
    """The summary, and the per-image and per-class tables. vernier's need the standard caps."""
    contest = Contest(name, setting, max_dets=(1, 10, 100))

    def figures(per_image, per_class):
        return [np.sum(per_image["tp_at_50"].to_numpy()), np.nanmean(per_class["ap"].to_numpy())]

    def vernier():
        result = contest.vernier(tables=("per_image", "per_class"))
        return figures(*(unnested(table) for table in (result.per_image, result.per_class)))

    def hotcoco(evaluation):
        ap, images = peers.finish(evaluation)[0], evaluation.image_diagnostics(0.5, 0.0)["img_summary"]
        evaluation.results(per_class=True)
        return [sum(image["tp"] for image in images.values()), ap]

    theirs = {"vernier": (vernier, None), **contest.after_evaluate("hotcoco", hotcoco)}
    return contest.case(
        lambda evaluator: figures(*evaluator.snapshot_with_tables()[1].values()),
        theirs,
        summed("The true positives at IoU 0.5 and the mean AP of the tables"),
    )


def unnested(frame):
    return frame.unnest(frame.columns[0]) if frame.width == 1 else frame


def per_detection(name, setting):
    """The summary, and a row for each detection."""
    contest = Contest(name, setting, retain_iou=True)

    def ours(evaluator):
        table = evaluator.snapshot_with_tables(["per_detection"])[1].per_detection
        return [len(table), len(table) - table["matched_gt_id_at_50"].null_count]

    def ultrafast(evaluation):
        peers.finish(evaluation)
        rows = evaluation.per_instance()[0]
        return [len(rows["score"]), np.count_nonzero((rows["gt_id"] >= 0) & ~rows["ignore"])]

    def vernier():
        table = unnested(contest.vernier(tables=("per_detection",)).per_detection)
        return [len(table), len(table) - table["matched_gt_id_at_50"].null_count()]

    return contest.case(
        ours,
        {"vernier": (vernier, None), **contest.after_evaluate("ultrafast-pycocotools", ultrafast)},
        Agreement("The counts of rows and of matched rows"),
    )


def per_pair(name, setting):
    contest = Contest(name, setting, retain_iou=True)
    return contest.case(
        lambda evaluator: [len(evaluator.snapshot_with_tables(["per_pair"])[1].per_pair)],
        {"vernier": (lambda: [len(contest.vernier(tables=("per_pair",)).per_pair)], None)},
        Agreement("The count of pairs"),
    )


def calibration(name, setting):
    contest, options = Contest(name, setting), {"binning": "equal_width", "min_score": 0.0}
    return contest.case(
        lambda evaluator: evaluator.calibration(**options).ece,
        {
            "vernier": (lambda: contest.vernier(calibration=True), lambda result: result.calibration(**options).ece),
            **contest.after_evaluate("hotcoco", lambda evaluation: evaluation.calibration(n_bins=15)["ece"]),
        },
        Agreement(
            "The expected calibration error", 1e-3, why="hotcoco's bins start at 0, and ours at the lowest score."
        ),
    )


def operating_points(name, setting):
    contest = Contest(name, setting)
    return contest.case(
        lambda evaluator: [evaluator.operating_points().best["f1"]],
        contest.after_evaluate(
            "ultrafast-pycocotools",
            lambda evaluation: [evaluation.detection_metrics(score_thr="best_f1", optimize="micro")["micro"]["f1"]],
        ),
        summed("The best F1"),
    )


def slices(name, setting):
    contest = Contest(name, setting)
    named = {str(number): list(contest.dataset.image_ids[number::SLICES]) for number in range(SLICES)}

    def hotcoco(evaluation):
        figures = evaluation.slice_by(named)
        return [figures[name]["AP50"] for name in named]

    return contest.case(
        lambda evaluator: [summary.metrics["AP50"] for summary in evaluator.slice_by(named).values()],
        contest.after_evaluate("hotcoco", hotcoco),
        summed("Each slice's AP50"),
    )


def error_types(name, setting):
    """vernier's decomposition is another one, over all thresholds."""
    contest, names = Contest(name, setting, error_analysis=True), ("Cls", "Loc", "Both", "Dupe", "Bkg")
    return contest.case(
        lambda evaluator: list(map(evaluator.error_types().delta_ap.get, names)),
        contest.after_evaluate(
            "hotcoco", lambda evaluation: list(map(evaluation.tide_errors()["delta_ap"].get, names))
        ),
        Agreement(
            "The AP gained by fixing Cls, Loc, Both, Dupe and Bkg",
            1e-3,
            why="hotcoco's differ from ours in the fourth decimal place.",
        ),
    )


def confusion(name, setting):
    contest = Contest(name, setting, error_analysis=True)
    cap = contest.work.caps[-1]

    def vernier():
        count = importlib.import_module("vernier.instance").confusion_matrix
        entries = count(contest.truth("vernier"), contest.rows(), max_dets_per_image=cap)
        return sum(count for true, detected, count in entries.iter_rows() if true == detected)

    return contest.case(
        lambda evaluator: evaluator.confusion_matrix().counts.trace(),
        {
            "vernier": (vernier, None),
            "hotcoco": (
                lambda: contest.loaded("hotcoco"),
                lambda run: run.confusion_matrix(max_det=cap)["matrix"].trace(),
            ),
        },
        Agreement(
            "The sum of the diagonal, and no other entry",
            relative=0.05,
            why="The peers match across classes only, and leave crowds out.",
        ),
    )


def compare(name, setting, draws=None):
    """Both models are matched already. Our time per draw includes the setup; hotcoco's does not."""
    draws = draws or (1000 if setting.on_gpu or name == "small" else 100)
    contest, wider = Contest(name, setting), np.float32([1, 1, 1.05, 1])
    other = dataclasses.replace(
        contest.work, results=contest.work.results | {"bbox": contest.work.results["bbox"] * wider}
    )
    ours = contest.ours(), contest.ours(synthetic.as_detections(on_device(other.results, setting)))

    @functools.cache
    def theirs():
        matched = contest.evaluated("hotcoco"), contest.evaluated("hotcoco", other.rows())
        return functools.partial(importlib.import_module("hotcoco").compare, *matched)

    def notes(seconds):
        per_draw = seconds["gpucoco"] / draws
        found = {f"{draws:,} draws,": f"{per_draw * 1e3:.2f} ms each"}
        if "hotcoco" in setting.peers:
            without, with_draws = (timeit.timeit(functools.partial(theirs(), n), number=1) for n in (0, PEER_DRAWS))
            taken = (with_draws - without) / PEER_DRAWS
            found[f"hotcoco, {PEER_DRAWS} draws,"] = f"{taken * 1e3:.1f} ms each"
            found["ratio per draw"] = f"{taken / per_draw:.1f}x"
        return found

    check = Check(
        "hotcoco",
        lambda: gpucoco.compare(*ours, 1).metrics["difference"][1].as_py(),
        lambda: theirs()(0)["deltas"]["AP50"],
        summed("The difference in AP50, and not its random interval"),
    )
    return Case(lambda: gpucoco.compare(*ours, draws), {}, notes=notes, checks=[check] * ("hotcoco" in setting.peers))


ANALYSES = (tables, per_detection, per_pair, calibration, operating_points, slices, error_types, confusion, compare)
CASES = {
    f"{analysis.__name__.replace('_', '-')}/{name}": functools.partial(analysis, name)
    for analysis in ANALYSES
    for name in ("small", "coco", "rfdetr", "dense")
} | {"compare/many-classes": functools.partial(compare, "many-classes", draws=32)}
