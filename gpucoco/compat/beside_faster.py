"""What `install` puts into an installed faster-coco-eval: gpucoco's classes, with that package's for all they lack."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from faster_coco_eval import core

from gpucoco.atomic import cached_property
from gpucoco.compat import coco, faster, params
from gpucoco.params import COCO_AREAS

_SERVED_OPTIONS = {"print_function", "lvis_style", "separate_eval", "kpt_oks_sigmas", "parity", "device", "budget"}
_USUAL_RANGES = {label: list(ends) for label, ends in COCO_AREAS.items() if label != "all"}
_USUAL_VALUES = {"ranges": (None, _USUAL_RANGES), "extra_calc": (False,), "use_area": (True,)}


class COCO(faster.COCO, core.COCO):  # type: ignore[misc]
    """gpucoco's methods, and behind them faster-coco-eval's."""

    annotation_file: Any = None
    use_deepcopy = False
    _print_function: Callable[[str], object] = staticmethod(print)

    def __init__(
        self,
        annotation_file: Any = None,
        use_deepcopy: bool = False,
        print_function: Callable[[str], object] = print,
    ) -> None:
        super().__init__(copy.deepcopy(annotation_file) if use_deepcopy else annotation_file)
        self.annotation_file = annotation_file
        self.use_deepcopy = use_deepcopy
        self._print_function = print_function

    def loadRes(self, resFile: Any, min_score: float = 0.0) -> Any:
        """Results, as an object of this class unless `min_score` is given."""
        if min_score:
            return core.COCO.loadRes(self, resFile, min_score)
        results = coco.COCO.loadRes(self, resFile)
        results.__class__ = COCO
        return results


class PycocotoolsCOCO(COCO):
    """Stands for pycocotools' class, whose ids stay as they are given. faster-coco-eval's evaluators take it too."""

    _unquotes_ids = False


class Params(params.Params, core.cocoeval.Params):  # type: ignore[misc]
    """gpucoco's attributes, and behind them faster-coco-eval's other spellings."""

    useSegm = None  # Hides a property of faster-coco-eval, which would set `iouType`.

    def __init__(self, own: params.Params) -> None:
        core.cocoeval.Params.__init__(self, own.iouType)
        self.__dict__.update(vars(own))

    setDetParams = core.cocoeval.Params.setDetParams


def _asks_for_more(iouType: str, further: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether these arguments ask for something that only faster-coco-eval does."""
    unserved = any(options[name] not in _USUAL_VALUES.get(name, ()) for name in options.keys() - _SERVED_OPTIONS)
    lvis_in_batches = options.get("lvis_style") and options.get("separate_eval")
    return bool(further or unserved or lvis_in_batches or iouType == "keypoints_crowd")


def _not_in_a_subclass(*names: str) -> TypeError:
    return TypeError(f"to use {sorted(names)} in a subclass, derive it from faster_coco_eval.core.COCOeval_faster")


class COCOeval_faster(faster.InstalledCOCOeval):
    """Options that gpucoco lacks give faster-coco-eval's own object. Results that it lacks come from such an object."""

    def __new__(cls, cocoGt: Any = None, cocoDt: Any = None, iouType: str = "segm", *args: Any, **options: Any) -> Any:
        if cls is COCOeval_faster and _asks_for_more(iouType, args, options):
            return core.COCOeval_faster(cocoGt, cocoDt, iouType, *args, **options)
        return super().__new__(cls)

    def __init__(self, cocoGt: Any = None, cocoDt: Any = None, iouType: str = "segm", **options: Any) -> None:
        if _asks_for_more(iouType, (), options):
            raise _not_in_a_subclass(*options)
        super().__init__(cocoGt, cocoDt, iouType, **{name: options[name] for name in options.keys() & _SERVED_OPTIONS})
        self.params = Params(self.params)

    def __setattr__(self, name: str, value: object) -> None:
        """Such an option may also be set later. This object then becomes the original."""
        if name in ("extra_calc", "use_area") and value not in _USUAL_VALUES[name]:
            if type(self) is not COCOeval_faster:
                raise _not_in_a_subclass(name)
            state = vars(self._original) | {name: getattr(self, name) for name in ("params", "cocoGt", "cocoDt")}
            state |= {"lvis_style": self.lvis_style, "_print_function": self.print_function or print}
            self.__dict__, self.__class__ = state, core.COCOeval_faster
        object.__setattr__(self, name, value)

    def _start_from(self, evaluator: Any) -> None:
        vars(self).pop("_original", None)
        super()._start_from(evaluator)

    @cached_property
    def _original(self) -> Any:
        """faster-coco-eval's evaluation of the same inputs, as far as this one has come."""
        p = self.params
        original = core.COCOeval_faster(self.cocoGt, self.cocoDt, p.iouType, lvis_style=self.lvis_style)
        vars(original.params).update({name: copy.copy(value) for name, value in vars(p).items() if name != "useSegm"})
        if self._paramsEval:
            original.run()
        return original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _original_names():
            return object.__getattribute__(self, name)
        return getattr(self._original, name)


@functools.cache
def _original_names() -> set[str]:
    return {*dir(core.COCOeval_faster()), "all_stats"}
