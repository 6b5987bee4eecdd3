"""Each module here has CASES: {name: function from a Setting to a Case}. A name is "interface/workload"."""

import importlib
import pkgutil

from bench.workloads import NAMES


def all_cases():
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {name: build for module in modules for name, build in module.CASES.items()}


def by_workload(names):
    """The names, with those of one workload together, since only the latest workload and its files are kept."""
    groups = {}
    for name in names:
        variant = name.partition("/")[2]
        workloads = (workload for workload in NAMES if f"{variant}-".startswith(f"{workload}-"))
        groups.setdefault(max(workloads, key=len, default=None), []).append(name)
    return [name for group in groups.values() for name in group]
