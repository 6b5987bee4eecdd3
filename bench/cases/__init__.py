"""Each module here has CASES: {name: function from a Setting to a Case}. A name is "interface/workload"."""

import importlib
import pkgutil


def all_cases():
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {name: build for module in modules for name, build in module.CASES.items()}
