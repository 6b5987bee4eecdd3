"""Prints saved measurements again: python -m bench.report SAVED.json... A later file's cases replace earlier ones."""

import dataclasses
import json
import sys
from pathlib import Path

from tabulate import tabulate

from bench.harness import OURS, WITH_CURVES, Measurement

RATIO_NAMES = {OURS: "to the figures", WITH_CURVES: "with precision and scores read"}
CURVES = (
    "With curves: gpucoco's `precision` and `scores` are read too. Both ratios are over the same time of the peer. "
    "A COCOeval fills those arrays anyway. vernier's summary route returns none, and is charged nothing for that."
)
COLD = "Cold: the peer was too slow to run again, so the time is that of its first run."


def save(runs, path):
    """`runs` has a list of measurements under each description of a device and the peers."""
    saved = {title: list(map(dataclasses.asdict, measurements)) for title, measurements in runs.items()}
    path.write_text(json.dumps(saved, indent=1), "utf-8")


def load(paths):
    runs = {}
    for path in paths:
        for title, saved in json.loads(Path(path).read_text("utf-8")).items():
            runs.setdefault(title, {}).update({each["name"]: Measurement(**each) for each in saved})
    return {title: list(by_name.values()) for title, by_name in runs.items()}


def _table(rows):
    """A column that is empty throughout is dropped."""
    filled = [name for name in rows[0] if any(row[name] for row in rows)]
    return tabulate([[row[name] for name in filled] for row in rows], filled, "github", disable_numparse=True)


def _target(goal):
    return f"{'at most ' * goal.at_most}{goal.target:g}x" if goal.target else ""


def _ratio(goal):
    if goal is None:
        return ""
    return f"{goal.ratio:.2f}x" + (f" ({_target(goal)}{', MISSED' * goal.missed})" if goal.target else "")


def _row(measurement, rules):
    """`rules` lists the rules of agreement, which the row refers to by number."""
    peer = measurement.fastest_peer
    goals = measurement.goals

    def milliseconds(contender):
        if contender not in measurement.seconds:
            return ""
        return f"{measurement.seconds[contender] * 1e3:.1f}{' cold' * (contender in measurement.cold)}"

    def megabytes(contender):
        size = measurement.peak_bytes.get(contender)
        return "" if size is None else f"{size / 1e6:.0f}"

    notes = [f"{label} {note}" for label, note in measurement.notes.items()]
    notes += [f"{label} {_ratio(goals[label])}" for label in measurement.other_goals]
    notes += [f"{other} {milliseconds(other)}" for other in measurement.cold if other != peer]
    notes += [f"without {other}: {reason}" for other, reason in measurement.left_out.items()]
    agreements = [
        f"{each['tolerance']} [{rules.index(each['rule']) + 1}]"
        + f", found {each['largest']:.0e}" * (each["largest"] > 0)
        for each in measurement.agreements
    ]
    return {
        "case": measurement.name,
        "gpucoco ms": milliseconds(OURS),
        "with curves": milliseconds(WITH_CURVES),
        "fastest peer": peer or "",
        "its ms": milliseconds(peer),
        "ratio (target)": _ratio(goals.get(OURS)),
        "with curves (target)": _ratio(goals.get(WITH_CURVES)),
        "runs": str(measurement.runs[OURS]),
        "peak MB": " / ".join(filter(None, map(megabytes, (OURS, WITH_CURVES)))),
        "its peak MB": megabytes(peer),
        "figures agree": "; ".join(agreements),
        "notes": "; ".join(notes),
    }


def misses(measurements):
    """(case, what, goal) for each missed target, with the smallest share of its target first."""
    goals = [
        (each.name, RATIO_NAMES.get(what, what), goal) for each in measurements for what, goal in each.goals.items()
    ]
    return sorted((entry for entry in goals if entry[2].missed), key=lambda entry: entry[2].reached)


def text(title, measurements):
    """The table and its notes, the skipped cases, the misses and the failures."""
    timed = [each for each in measurements if each.seconds]
    rules = list(dict.fromkeys(agreement["rule"] for each in timed for agreement in each.agreements))
    missed = [
        {"missed": name, "what": what, "ratio": f"{goal.ratio:.2f}x", "target": _target(goal)}
        | {"reached": f"{goal.reached:.0%}"}
        for name, what, goal in misses(timed)
    ]
    parts = [
        title,
        timed and _table([_row(each, rules) for each in timed]),
        any(WITH_CURVES in each.seconds for each in timed) and CURVES,
        any(each.cold for each in timed) and COLD,
        "\n".join(f"[{number}] {rule}" for number, rule in enumerate(rules, 1)),
        "\n".join(f"Skipped {each.name}: {each.skipped}" for each in measurements if each.skipped),
        _table(missed) if missed else timed and "No target was missed.",
        "\n".join(f"FAILED {each.name}: {each.failure}" for each in measurements if each.failure),
    ]
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(*(text(*run) for run in load(sys.argv[1:]).items()), sep="\n\n")
