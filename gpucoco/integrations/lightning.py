"""A Lightning callback that logs a `MeanAveragePrecision` in full."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpucoco import Cells, InvalidConfig
from gpucoco.integrations.versions import check_version
from gpucoco.torch.metric import MeanAveragePrecision

# Lightning is published under two names, and each `Trainer` takes only callbacks of its own.
_PACKAGES = [name for name in ("lightning", "pytorch_lightning") if importlib.util.find_spec(name)] or ["lightning"]
_CALLBACKS: Any = [importlib.import_module(name).Callback for name in _PACKAGES]


class LogMetric(*_CALLBACKS):  # type: ignore[misc]
    """After each validation and test it logs `flat_metrics()` under "val/" or "test/", and the plots.

    The module only calls the metric's `update`. The callback resets it before each of those loops.

    Args:
        metric: The name of the module's attribute that holds gpucoco's `MeanAveragePrecision`.
        plots: Also save the charts in the run's folder, and give them to TensorBoard's and Weights & Biases' loggers.
            They need the `report` extra.
    """

    def __init__(self, metric: str = "metric", *, plots: bool = True) -> None:
        self.metric = metric
        self.plots = plots
        if plots:
            importlib.import_module("matplotlib")  # Its absence should not show only after an epoch.

    def _metric_of(self, module: Any) -> MeanAveragePrecision:
        if not isinstance(found := getattr(module, self.metric, None), MeanAveragePrecision):
            raise InvalidConfig(
                f"{type(module).__name__}.{self.metric} must be a gpucoco.torch.MeanAveragePrecision; give LogMetric "
                "the name of the attribute that is"
            )
        return found

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning's hook."""
        check_version(
            next(name for cls in type(trainer).__mro__ if (name := cls.__module__.split(".")[0]) in _PACKAGES)
        )

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        """Lightning's hook."""
        self._metric_of(pl_module).reset()

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning's hook. It runs before the module's own, which may compute and reset as before."""
        if not trainer.sanity_checking:
            self._log(trainer, pl_module, "val")

    def on_test_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning's hook."""
        self._log(trainer, pl_module, "test")

    def _log(self, trainer: Any, module: Any, stage: str) -> None:
        metric = self._metric_of(module)
        for iou_type in metric.iou_type:
            prefix = f"{stage}/{iou_type}/" if len(metric.iou_type) > 1 else f"{stage}/"
            cells = metric.analyses(iou_type)
            # Every rank has the figures of all, so Lightning has nothing to reduce.
            module.log_dict(cells.flat_metrics(prefix), rank_zero_only=True)
            # Every rank must ask for the folder. A logger that writes to a server has none.
            folder = trainer.log_dir or trainer.default_root_dir
            draws = self.plots and trainer.is_global_zero and not trainer.fast_dev_run
            if draws and len(cells.tables(["per_class"]).per_class):
                with _local(f"{folder}/plots") as local:
                    _log_plots(trainer, cells, metric.error_analysis, prefix, local)
        metric._group.release_scratch()


@contextlib.contextmanager
def _local(folder: str) -> Iterator[Path]:
    """The folder itself, or for a URL such as s3://bucket/run a temporary one, whose files are then sent there."""
    if "://" not in folder:
        yield Path(folder)
        return
    system, remote = importlib.import_module("fsspec.core").url_to_fs(folder)  # Lightning depends on it.
    with tempfile.TemporaryDirectory() as local:
        yield Path(local)
        system.put(f"{local}/", f"{remote}/", recursive=True)


def _log_plots(trainer: Any, cells: Cells, has_errors: bool, prefix: str, folder: Path) -> None:
    results: dict[str, Any] = {"classes": cells.tables(["per_class"]), "thresholds": cells.operating_points()}
    if has_errors:
        results |= {"errors": cells.error_types(), "confusions": cells.confusion_matrix(min_score="best")}
    (folder / prefix).mkdir(parents=True, exist_ok=True)
    for name, result in results.items():
        path = folder / prefix / f"{name}.png"
        result.plot().savefig(path)
        for logger in trainer.loggers:
            if hasattr(logger, "log_image"):
                logger.log_image(key=prefix + name, images=[str(path)], step=trainer.global_step)
            elif hasattr(getattr(logger, "experiment", None), "add_image"):
                with Image.open(path) as image:
                    pixels = np.asarray(image.convert("RGB"))
                logger.experiment.add_image(prefix + name, pixels, trainer.global_step, dataformats="HWC")
