"""The spellings of faster-coco-eval that Ultralytics and D-FINE use."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpucoco import MemoryBudget, Params, Summary
from gpucoco.analysis.summaries import SummaryOfArrays, mean_of_defined
from gpucoco.atomic import cached_property
from gpucoco.compat import coco
from gpucoco.compat.cocoeval import COCOeval
from gpucoco.compat.eval_imgs import arrays_of
from gpucoco.compat.inputs import Inputs
from gpucoco.errors import InvalidConfig


class COCO(coco.COCO):
    """faster-coco-eval's class, which takes a quoted image id for the number."""

    _unquotes_ids = True


class COCOeval_faster(COCOeval):
    """faster-coco-eval's class. `parity`, `device` and `budget` are those of `StreamingEvaluator`.

    Args:
        print_function: Is given each line of the summary, in place of `print`.
        lvis_style: Use the LVIS protocol in full, with its one cap of 300 detections per image.
        separate_eval: Changes nothing. With or without it, `accumulate` may be left out.
        kpt_oks_sigmas: One for each keypoint. Default: COCO's 17.
    """

    use_area = True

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
        self.lvis_style = lvis_style
        if kpt_oks_sigmas is not None:
            self.params.kpt_oks_sigmas = np.array(kpt_oks_sigmas)

    @property
    def lvis_style(self) -> bool:
        """It may be set until `evaluate`. Default caps then change with it."""
        return self._protocol == "lvis"

    @lvis_style.setter
    def lvis_style(self, wanted: bool) -> None:
        p = self.params
        protocol = "lvis" if wanted and p.iouType != "keypoints" else "coco"  # The original has no rules for poses.
        if protocol != self._protocol:
            old, new = (list(Params(iou_type=p.iouType, protocol=name).caps) for name in (self._protocol, protocol))
            p.maxDets = new if list(p.maxDets) == old else p.maxDets
            self._protocol = protocol

    def _read_inputs(self, params: Params) -> Inputs:
        given = super()._read_inputs(params)
        if not self.use_area and self.params.iouType == "keypoints" and not np.isnan(given.dataset.areas).all():
            raise InvalidConfig("use_area=False needs faster-coco-eval, and compat.install(faster_coco_eval=True)")
        return given

    def _print(self, line: str) -> None:
        (self.print_function or print)(line)

    def _accumulate_if_due(self) -> None:
        """The original accumulates within `evaluate`."""
        if self._paramsEval and self._summary is None and "eval" not in vars(self):
            printing = self.print_function
            self.print_function = lambda line: None
            try:
                self.accumulate()
            finally:
                self.print_function = printing

    @cached_property
    def eval(self) -> dict[str, Any]:
        """As in `COCOeval`."""
        self._accumulate_if_due()
        return vars(self).get("eval") or super().eval

    def _figures(self) -> Summary:
        self._accumulate_if_due()
        return super()._figures()

    def __str__(self) -> str:
        if self.print_function and self._paramsEval:
            self.summarize()
        return super().__str__()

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
        by_ordinal = caps == (1, 10, 100) or self.lvis_style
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
        recall = (self.eval if isinstance(summary, SummaryOfArrays) else arrays_of(summary, ["recall"]))["recall"]
        for iou in (0.5, 0.75):
            at_iou = recall[np.equal(summary.params.iou_thresholds, iou), :, 0, -1]
            named.setdefault(f"AR_{iou * 100:.0f}", mean_of_defined(at_iou))
        return named

    def run(self) -> None:
        """Evaluate, accumulate and summarize."""
        self.evaluate()
        self.accumulate()
        self.summarize()


class InstalledCOCOeval(COCOeval_faster):
    """Under faster-coco-eval's own name, the figures are at the largest cap, as there, and not at 100."""

    def _figures(self) -> Summary:
        summary = super()._figures()
        cap = summary.params.caps[-1]
        if all(figure.cap == cap for figure in summary.figures if figure.kind == "AP"):
            return summary
        at_cap = SummaryOfArrays(
            {name: self.eval[name][..., -1:] for name in ("precision", "recall")},
            dataclasses.replace(summary.params, max_dets=[cap]),
            parity="corrected",
            dataset=None,
            category_ids=range(self.eval["recall"].shape[1]),
        )
        largest = dict(zip(at_cap.figures, at_cap.stats, strict=True))
        figures = [each._replace(cap=cap) if each.name in at_cap.metrics else each for each in summary.figures]
        at_cap.params = summary.params
        at_cap.figures = figures
        at_cap.stats = np.array([largest.get(each, own) for each, own in zip(figures, summary.stats, strict=True)])
        return at_cap
