"""Trains a small detector, and scores each epoch with `CocoEvaluator`.

python examples/train.py
torchrun --nproc-per-node=2 examples/train.py
"""

import argparse
import os

import shapes
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from gpucoco.torch import CocoEvaluator


@torch.inference_mode()
def evaluate(model, loader, evaluator, device):
    model.eval()
    evaluator.cleanup()
    for pictures, targets in loader:
        found = shapes.detections(model(pictures.to(device)))
        evaluator.update({target["image_id"]: each for target, each in zip(targets, found, strict=True)})
    evaluator.synchronize_between_processes()  # also drops the images that the sampler repeated


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device, rank, ranks = arguments.device, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))

    torch.manual_seed(0)
    model = shapes.Detector().to(device)
    if ranks > 1:
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    training, validation = (
        DataLoader(data, 16 // ranks, sampler=DistributedSampler(data, ranks, rank), collate_fn=shapes.collate)
        for data in (shapes.Shapes(512, seed=0), shapes.Shapes(101, seed=1))
    )
    evaluator = CocoEvaluator(validation.dataset.annotation_file(), ["bbox"])

    for epoch in range(arguments.epochs):
        model.train()
        training.sampler.set_epoch(epoch)
        for pictures, targets in training:
            optimizer.zero_grad()
            shapes.loss(model(pictures.to(device)), targets).backward()
            optimizer.step()
        evaluate(model, validation, evaluator, device)
        if rank == 0:
            evaluator.accumulate()
            evaluator.summarize()
            run = evaluator.coco_eval["bbox"]
            print(f"epoch {epoch}: AP {run.stats[0]:.3f} on {len(run.params.imgIds)} images")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
