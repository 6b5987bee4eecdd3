"""The benchmark's harness and report, and each interface on its smallest workload. No test looks at a real time."""

import importlib.util
import json

import numpy as np
import pytest

from bench import __main__ as command
from bench import peers, real, report
from bench.agreement import Agreement, Disagreement, summary_figures
from bench.cases import all_cases, by_workload
from bench.harness import OURS, WITH_CURVES, Case, Check, Goal, Measurement, SelfTimed, Setting, Unavailable, measure
from bench.targets import TARGETS

EXACT = Agreement("figures")


@pytest.fixture
def setting(tmp_path):
    return Setting("cpu", (), 0, tmp_path)


def taking(first, later=None):
    """A contender that reports these seconds for its first run and for the later ones."""
    seconds = iter([first])
    return lambda: SelfTimed(next(seconds, later or first), [1.0])


def test_a_tolerance_is_applied_as_it_is_printed():
    loose = Agreement("figures", 0.001, 0.05, "Because.")
    assert str(loose) == "figures: 0.001 + 5%. Because."
    assert loose.check("peer", [1.05, 0], [1, 0.0005]) == pytest.approx(0.05)
    assert EXACT.tolerance == "exact"
    with pytest.raises(Disagreement, match=r"at \[\[1\]\], peer gives \[0.002\]"):
        loose.check("peer", [1, 0], [1, 0.002])


@pytest.mark.parametrize("theirs", [[0.5, np.nextafter(0.25, 1)], [0.5], [0.5, np.nan], [-1, 0.25]])
def test_exact_means_exact(theirs):
    with pytest.raises(Disagreement):
        summary_figures([1, 10, 100]).check("peer", [0.5, 0.25], theirs)


def test_only_an_absent_headline_is_left_out():
    agreement = summary_figures([1, 10, 300])
    assert agreement.check("peer", [0.5, 0.25], [-1, 0.25]) == 0
    assert "AP is left out" in str(agreement)
    with pytest.raises(Disagreement):
        agreement.check("peer", [0.5, 0.25], [0.4, 0.25])


def test_slow_peers_are_timed_warm_or_marked_cold(setting):
    contenders = {"fast": taking(0.2, 0.1), "outpaced": taking(0.9, 0.7), "outpaced and slow": taking(2, 1.5)}
    case = Case(taking(1, 0.02), contenders, with_curves=taking(1, 0.05))
    found = measure("evaluate/coco", case, setting, repeats=5, patience=10)
    assert found.runs == {OURS: 5, WITH_CURVES: 5, "fast": 10, "outpaced": 1, "outpaced and slow": 0}
    assert found.seconds["outpaced"] == 0.7
    assert found.cold == ["outpaced and slow"]
    assert found.goals == {OURS: Goal(5, 7), WITH_CURVES: Goal(2, 7)}

    alone = measure("case", Case(taking(1), {"peer": taking(11, 9)}), setting, repeats=2, patience=10)
    assert "11000.0 cold" in report.text("title", [alone])


def test_misses_come_worst_first():
    measurements = [
        Measurement("met", 2, seconds={OURS: 1, "peer": 2}),
        Measurement("near", 2, 4, seconds={OURS: 1, WITH_CURVES: 2, "peer": 1.8}),
        Measurement("grows", seconds={OURS: 1}, other_goals={"growth": Goal(30, 15, at_most=True)}),
    ]
    assert [(name, goal.reached) for name, _, goal in report.misses(measurements)] == [
        ("near", 0.225),
        ("grows", 0.5),
        ("near", 0.9),
    ]


def test_a_failure_loses_no_other_case(monkeypatch, tmp_path, capsys):
    saved = tmp_path / "saved.json"

    def absent(setting):
        raise Unavailable("no data")

    def last(setting):
        assert [len(run) for run in json.loads(saved.read_bytes()).values()] == [5]
        return Case(taking(1), {"peer": taking(3)})

    cases = {
        "a/figures": lambda setting: Case(lambda: [1], {"peer": lambda: [2]}),
        "a/curves": lambda setting: Case(lambda: [1], {}, checks=[Check("peer", lambda: [1], lambda: [2], EXACT)]),
        "a/error": lambda setting: 1 / 0,
        "a/data": absent,
        "a/package": lambda setting: importlib.import_module("no_such_package"),
        "a/last": last,
    }
    monkeypatch.setattr(command, "all_cases", lambda: cases)
    monkeypatch.setitem(TARGETS, "a/last", 2)
    options = ["--device=cpu", "--repeats=1", f"--save={saved}"]
    assert command.main(["*", *options]) == 1
    printed = capsys.readouterr().out
    ((title, run),) = report.load([saved]).items()
    assert report.text(title, run) in printed
    assert [each.name for each in run if each.failure] == ["a/figures", "a/curves", "a/error"]
    assert "Skipped a/package: no_such_package is not installed" in printed
    assert "3.00x (2x)" in printed
    assert command.main(["a/d*", "a/error", "--skip=*/error", *options]) == 0


def test_a_missed_target_fails_the_run(monkeypatch):
    cases = dict.fromkeys(["a/2", "a/4"], lambda _: Case(taking(1), {"peer": taking(3)}))
    monkeypatch.setitem(TARGETS, "a/2", 2)
    monkeypatch.setitem(TARGETS, "a/4", 4)
    monkeypatch.setattr(command, "all_cases", lambda: cases)
    runs = (["a/2"], ["a/*"], ["a/*", "--allow-misses"])
    assert [command.main([*arguments, "--device=cpu", "--repeats=1"]) for arguments in runs] == [0, 1, 0]


def test_the_default_cases_exist():
    assert set(TARGETS) <= set(all_cases())


def test_cases_of_one_workload_run_together():
    names = ["a/coco", "a/real-detr", "a/real-detr-small", "b/coco-rounded", "b/real-detr"]
    assert by_workload(names) == ["a/coco", "b/coco-rounded", "a/real-detr", "b/real-detr", "a/real-detr-small"]


def test_every_slow_peer_names_cases_that_exist():
    reasons = {reason for name in all_cases() for reason in peers.left_out(name, command.FAST_PEERS).values()}
    assert reasons >= {reason for *_, reason in peers.TOO_SLOW} or not all(map(peers.version, command.FAST_PEERS))


@pytest.mark.usefixtures("real_data")
def test_tiled_copies_differ_only_in_their_scores():
    truth, results = real.tiled("voc_100_detr", 200, seed=1)
    first, second = results[: len(results) // 2], results[len(results) // 2 :]
    assert len({annotation["id"] for annotation in truth["annotations"]}) == 2 * 273
    for one, other in zip(first, second, strict=True):
        assert (one["image_id"] + 100, one["bbox"]) == (other["image_id"], other["bbox"])
        assert 0 < abs(one["score"] / other["score"] - 1) < 2 * real.JITTER


def test_tiling_needs_the_data(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUCOCO_SHARED", str(tmp_path))
    with pytest.raises(Unavailable, match="voc_100_detr"):
        real.tiled("voc_100_detr", 200, seed=1)


# The others start processes or take seconds.
QUICK = [name for name in all_cases() if name.endswith("small") and not name.startswith(("command/", "compare/"))]


@pytest.mark.filterwarnings("ignore:hotcoco")
@pytest.mark.parametrize("name", QUICK)
def test_the_smallest_cases_agree_with_the_installed_peers(name):
    arguments = command.make_parser().parse_args(["--repeats=1", "--patience=0"])
    found = command.run_case(name, all_cases()[name], "cpu", arguments)
    if found.skipped:
        pytest.skip(found.skipped)
    assert found.failure is None
    assert found.agreements or not found.fastest_peer
