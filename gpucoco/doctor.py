"""What `gpucoco doctor` finds out: which device would be used and why, and whether that device gives the right bits."""

import functools
import importlib
import platform
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucoco import Detections, Params, __version__, evaluate, synthetic
from gpucoco.backend import backend_for, cuda_advice
from gpucoco.backend.cpu import thread_count
from gpucoco.backend.cuda import CudaBackend
from gpucoco.data.reach import why_unreachable
from gpucoco.errors import DeviceUnavailable

_SHAPE = synthetic.Shape(images=4, categories=3, objects_per_image=6, detections_per_image=12)
_JOINTS = np.linspace(0, 1, 17)[:, None]  # Each pose lies along its box's diagonal.


class TorchBuild(NamedTuple):
    version: str | None = None  # None if torch is absent or broken.
    cuda: str | None = None  # The CUDA release that it was built for.
    accelerator: str | None = None  # "cuda", "rocm", "mps" or "xpu", if it sees one.
    problem: str = "not installed"


def examine(device: str = "auto") -> Iterator[tuple[str, str]]:
    """Gives each finding as soon as it is made, as a topic and a sentence.

    It ends with `DeviceUnavailable` if gpucoco cannot rightly use a GPU that was asked for, or torch's NVIDIA card.
    """
    system = f"{platform.system()} {platform.machine()}"
    yield "gpucoco", f"{__version__}, on Python {platform.python_version()}, NumPy {np.__version__}, {system}"
    on_cpu = score_example(np.asarray, "cpu")
    yield "CPU", f"scored a small example of boxes, masks and keypoints, and uses up to {thread_count()} thread(s)"
    torch = find_torch()
    yield "torch", advice(torch)
    if torch.accelerator not in (None, "cuda"):
        yield "Tensors", _copied(str(torch.accelerator))
        if device == "auto":
            yield "Device", f"the CPU, since {why_unreachable(torch.accelerator)}"
            return
    if device == "cpu":
        yield "Device", "the CPU, as asked"
        return

    try:
        backend = backend_for("cuda" if device == "auto" else device)
    except DeviceUnavailable as error:
        yield "GPU", f"none that gpucoco can use: {error}"
        if device != "auto":
            raise
        yield "Device", "the CPU, since there is no GPU to use"
        if torch.accelerator == "cuda":
            yield "Tensors", _copied("cuda")
            raise DeviceUnavailable("torch has a GPU that gpucoco could use, but cannot yet; see above") from None
        return
    assert isinstance(backend, CudaBackend)
    yield from _examine_gpu(backend, torch, on_cpu)
    yield "Device", f"{backend.device} for arrays that lie on it, or if asked for; the CPU for files and host arrays"


def _copied(accelerator: str) -> str:
    return f"those on {accelerator} are copied to the host and scored on the CPU, with one warning"


def _examine_gpu(backend: CudaBackend, torch: TorchBuild, on_cpu: dict[str, bytes]) -> Iterator[tuple[str, str]]:
    yield "GPU", backend.description()
    try:
        start = time.perf_counter()
        kernels = backend.compile_all()
        yield "Kernels", f"{kernels} are compiled and in CuPy's cache, after {time.perf_counter() - start:.1f} s"
        # The example arrives as the user's own batches would.
        owner = "torch" if torch.accelerator == "cuda" else "CuPy"
        place = {"device": backend.device} if owner == "torch" else {}  # CuPy takes the one that is selected.
        with backend.selected():
            on_gpu = score_example(functools.partial(importlib.import_module(owner.lower()).asarray, **place), "auto")
    except Exception as error:  # NVRTC, the driver, CuPy and torch each have errors of their own.
        raise DeviceUnavailable(f"{backend.device} could not run the kernels: {error!r}") from error
    if differing := [name for name in on_cpu if on_gpu[name] != on_cpu[name]]:
        raise DeviceUnavailable(
            f"{backend.device} and the CPU differ in {', '.join(differing)}. Evaluate on the CPU, and report this"
        )
    yield "Check", f"from {owner}'s arrays on the GPU, the example's figures and curves equal the CPU's bit for bit"


def find_torch() -> TorchBuild:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:  # An installed one may lack one of its shared libraries.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        return TorchBuild() if is_absent else TorchBuild(problem=f"installed, but it cannot be imported ({error})")
    kinds = {
        "rocm" if torch.version.hip else "cuda": torch.cuda,
        "mps": torch.backends.mps,
        "xpu": getattr(torch, "xpu", None),  # Older releases lack it.
    }
    accelerator = next((kind for kind, module in kinds.items() if module and module.is_available()), None)
    return TorchBuild(torch.__version__, torch.version.cuda, accelerator)


def advice(torch: TorchBuild) -> str:
    if torch.version is None:
        return f"{torch.problem}. For a GPU: {cuda_advice(None)}"
    if torch.cuda is None:
        seen = f"an accelerator ({torch.accelerator})" if torch.accelerator else "no accelerator"
        return f"{torch.version}, built without CUDA, and it sees {seen}. It needs no CUDA extra"
    built = f"{torch.version}, built for CUDA {torch.cuda}, and it sees {'a' if torch.accelerator else 'no'} GPU"
    return f"{built}. For a GPU: {cuda_advice(torch.cuda)}"


def _poses(boxes: NDArray[Any]) -> NDArray[Any]:
    """[N, 17, 3], all visible."""
    points = boxes[:, None, :2] + _JOINTS * boxes[:, None, 2:]
    return np.dstack([points, np.full(points.shape[:2], 2.0)])


def _filled(boxes: NDArray[Any]) -> Any:
    """Booleans [N, H, W]: the pixels whose centres lie in each box."""
    x, y, width, height = boxes.T[:, :, None, None]
    rows, columns = np.ogrid[0.5 : synthetic.HEIGHT, 0.5 : synthetic.WIDTH]
    return (y <= rows) & (rows < y + height) & (x <= columns) & (columns < x + width)


def score_example(upload: Callable[[NDArray[Any]], Any], device: str) -> dict[str, bytes]:
    """The bits of the results for a small example of each main IoU type. `upload` places the detections' arrays."""
    ground_truth, results = synthetic.generate(_SHAPE)
    x, y, width, height = ground_truth["bbox"].T
    ground_truth["segmentation"] = np.stack([x, y, x + width, y, x + width, y + height, x, y + height], 1)[:, None]
    ground_truth["keypoints"] = _poses(ground_truth["bbox"]).reshape(len(x), -1)
    dataset = synthetic.as_annotation_file(_SHAPE, ground_truth, results)
    shapes: dict[str, dict[str, Any]] = {
        "bbox": {"boxes": upload(results["bbox"]), "box_format": "xywh"},
        "segm": {"masks": upload(_filled(results["bbox"]))},
        "keypoints": {"keypoints": upload(_poses(results["bbox"]))},
    }
    bits = {}
    for iou_type, columns in shapes.items():
        detections = Detections(
            image_ids=upload(results["image_id"]),
            category_ids=upload(results["category_id"]),
            scores=upload(results["score"]),
            **columns,
        )
        summary = evaluate(dataset, detections, Params(iou_type=iou_type), device=device)
        for name in ("stats", "precision", "recall", "scores"):
            bits[f"{iou_type} {name}"] = getattr(summary, name).tobytes()
    return bits
