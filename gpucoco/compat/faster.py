"""The spellings of faster-coco-eval that Ultralytics and D-FINE use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpucoco import MemoryBudget
from gpucoco.analysis.summaries import mean_of_defined
from gpucoco.compat.cocoeval import COCOeval
from gpucoco.params import Params
from gpucoco.protocols import PROTOCOLS


class COCOeval_faster(COCOeval):
    """faster-coco-eval's class. `parity`, `device` and `budget` are those of `StreamingEvaluator`.

    Args:
        print_function: Is given each line of the summary, in place of `print`.
        lvis_style: Use the LVIS protocol in full, with its one cap of 300 detections per image.
        separate_eval: Changes nothing.
        kpt_oks_sigmas: One for each keypoint. Default: COCO's 17.
    """

    def __init__(
        self,
        cocoGt: Any = None,
        cocoDt: Any = None,
        iouType: str = "segm",
        *,
        print_function: Callable[[str], object] | None = None,
        lvis_style: bool = False,
        separate_eval: bool = False,
        kpt_oks_sigmas: ArrayLike | None = None,
        parity: str = "corrected",
        device: object = "auto",
        budget: MemoryBudget | None = None,
    ) -> None:
        super().__init__(cocoGt, cocoDt, iouType, parity=parity, device=device, budget=budget)
        self.print_function = print_function
        if lvis_style:
            self._protocol = "lvis"
            self.params.maxDets = list(Params(protocol=self._protocol).caps)
        if kpt_oks_sigmas is not None:
            self.params.kpt_oks_sigmas = np.array(kpt_oks_sigmas)

    def _print(self, line: str) -> None:
        (self.print_function or print)(line)

    @property
    def _evalImgs_cpp(self) -> Any:
        return self.evalImgs

    @_evalImgs_cpp.setter
    def _evalImgs_cpp(self, entries: Any) -> None:
        self.evalImgs = entries

    @property
    def stats_as_dict(self) -> dict[str, float]:
        """`stats` under faster-coco-eval's names: "AP_all", "AP_50", "AP_small", "APr" and so on."""
        summary = self._figures()
        caps = summary.params.caps
        ordinals = dict(zip(caps, ("all", "second", "third"), strict=False))
        by_ordinal = caps == (1, 10, 100) or not PROTOCOLS[self._protocol].caps_cells
        named = {}
        for figure, value in zip(summary.figures, summary.stats.tolist(), strict=True):
            if figure.frequency:
                name = figure.name
            elif figure.iou:
                name = f"{figure.kind}_{figure.iou * 100:.0f}"
            elif figure.name == f"AR{figure.cap}":
                name = f"AR_{ordinals[figure.cap] if by_ordinal else figure.cap}"
            else:
                name = f"{figure.kind}_{figure.area}"
            named[name] = value
        recall = summary.recall if hasattr(summary, "recall") else self.eval["recall"]
        for iou in (0.5, 0.75):
            at_iou = recall[np.equal(summary.params.iou_thresholds, iou), :, 0]
            named.setdefault(f"AR_{iou * 100:.0f}", mean_of_defined(at_iou if at_iou.ndim == 2 else at_iou[..., -1]))
        return named

    def run(self) -> None:
        """Evaluate, accumulate and summarize."""
        self.evaluate()
        self.accumulate()
        self.summarize()
