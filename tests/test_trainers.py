"""What a real torch trainer does to an evaluator: compiled steps, wrapper tensors, and its own process group."""

import pytest

import gpucoco
from gpucoco import Detections, InvalidAnnotation, StreamingEvaluator
from tests.oracle import assert_matches_reference, reference
from tests.scenes import as_detections, as_dicts, image_ids, scene

torch = pytest.importorskip("torch")
pytest.importorskip("torchmetrics")
dist = torch.distributed
pytestmark = pytest.mark.filterwarnings("ignore:.*all_gather_tensor. is deprecated")

TRUTH, RESULTS = scene(11)
IDS = image_ids(TRUTH)


@pytest.fixture(scope="module")
def expected():
    return reference(TRUTH, RESULTS)


@pytest.fixture
def join_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield lambda backend="gloo": dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if dist.is_initialized():
        dist.destroy_process_group()


def gathered(tensor):
    from torch.distributed._functional_collectives import all_gather_tensor

    return all_gather_tensor(tensor, 0, dist.group.WORLD) if len(tensor) else tensor


def distributed(tensor):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    return distribute_tensor(tensor, init_device_mesh("cpu", (1,)))


WRAPPERS = {
    "collective": gathered,
    "sliced collective": lambda tensor: gathered(torch.cat([tensor, tensor]))[len(tensor) :],
    "DTensor": distributed,
    "negative bit": lambda tensor: torch._neg_view(-tensor),
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapper_tensors_are_read(device, join_group, wrapper, expected):
    from gpucoco.torch import MeanAveragePrecision

    def put(values):
        return WRAPPERS[wrapper](torch.from_numpy(values))

    join_group()
    assert_matches_reference(gpucoco.evaluate(TRUTH, as_detections(RESULTS, put), device=device), expected)
    mixed = [*as_dicts(RESULTS, IDS[:4], put), *as_dicts(RESULTS, IDS[4:], torch.from_numpy)]
    batch = Detections.from_dicts(mixed, IDS, box_format="xywh")
    assert_matches_reference(gpucoco.evaluate(TRUTH, batch, device=device), expected)

    def metric(put):
        target = as_dicts(TRUTH["annotations"], IDS, put)
        target = [entry | {"image_id": put(torch.tensor([id]).numpy())} for id, entry in zip(IDS, target, strict=True)]
        return MeanAveragePrecision("xywh")(as_dicts(RESULTS, IDS, put), target)

    torch.testing.assert_close(metric(put), metric(torch.from_numpy), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of")
def test_tensors_that_cannot_be_read_are_named():
    from torch._subclasses.fake_tensor import FakeTensorMode

    def refusal(scores):
        detections = as_detections(RESULTS, torch.from_numpy)
        detections.scores = scores
        with pytest.raises(InvalidAnnotation, match="scores is") as raised:
            gpucoco.evaluate(TRUTH, detections)
        return str(raised.value)

    scores = torch.rand(len(RESULTS))
    assert "FakeTensor" in refusal(FakeTensorMode().from_tensor(scores))
    assert "nested" in refusal(torch.nested.nested_tensor([scores]))
    assert "no memory" in refusal(torch._efficientzerotensor(len(RESULTS)))


def test_a_tensor_that_is_split_among_ranks_is_not_guessed_at():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        detections = as_detections(RESULTS, torch.from_numpy)
        detections.scores = DTensor.from_local(detections.scores, init_device_mesh("cpu", (2,)), [Shard(0)])
        with pytest.raises(InvalidAnnotation, match=r"scores is a DTensor .* to_local"):
            gpucoco.evaluate(TRUTH, detections)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("interface", ["evaluator", "metric", "metric forward", "coco evaluator"])
def test_update_inside_a_compiled_step(device, interface):
    """Only the model's own arithmetic is compiled, and the figures are those of an eager step."""
    from gpucoco.torch import CocoEvaluator, MeanAveragePrecision

    def put(values):
        return torch.from_numpy(values).to(device.for_torch)

    def validate(compile):
        evaluator = StreamingEvaluator(TRUTH, device=device)
        coco_evaluator = CocoEvaluator(TRUTH, ["bbox"], device=device)
        metric = MeanAveragePrecision("xywh")

        @compile
        def step(found, target, id):
            found = {**found, "scores": found["scores"] * 0.5}
            if interface == "evaluator":
                evaluator.update(Detections.from_dicts([found], [id], box_format="xywh"))
            elif interface == "coco evaluator":
                coco_evaluator.update({id: found})
            else:
                (metric.update if interface == "metric" else metric)([found], [target])

        for id in IDS:
            step(*(as_dicts(side, [id], put)[0] for side in (RESULTS, TRUTH["annotations"])), id)
        if interface == "coco evaluator":
            coco_evaluator.accumulate()
            return coco_evaluator.stats_as_dict["bbox"]["AR_third"]
        return evaluator.snapshot().metrics["AP"] if interface == "evaluator" else metric.compute()["map"]

    graphs = []

    def note_graph(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    torch.compiler.reset()
    assert validate(torch.compile(backend=note_graph)) == validate(lambda step: step) > 0
    assert all("* 0.5" in graph for graph in graphs)
    assert graphs


@pytest.mark.parametrize(("backend", "sent_from"), [("gloo", "cpu"), ("cpu:gloo", "cpu"), ("cuda:gloo", "cuda")])
def test_partials_are_sent_from_a_device_that_the_group_has(join_group, backend, sent_from):
    """On a machine with a GPU, a group that names no backend has one for CUDA alone, as the last of these does."""
    from gpucoco.distributed import _transport_device

    join_group(backend)
    assert _transport_device(None).type == sent_from


def test_nccl_is_not_given_host_tensors_under_torch_2_0(monkeypatch):
    from gpucoco.distributed import _transport_device

    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cpu:nccl,cuda:nccl")
    assert _transport_device(None).type == "cuda"


def test_a_group_that_names_no_backend(device, join_group, expected):
    import gpucoco.distributed

    join_group(None)
    evaluator = StreamingEvaluator(TRUTH, device=device)
    evaluator.update(RESULTS)
    assert_matches_reference(gpucoco.distributed.snapshot(evaluator), expected)
