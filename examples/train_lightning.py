"""The same detector as a Lightning module, scored with `MeanAveragePrecision`.

python examples/train_lightning.py
torchrun --nproc-per-node=2 examples/train_lightning.py --devices 2
"""

import argparse

import lightning
import shapes
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from torch.utils.data import DataLoader

from gpucoco.torch import MeanAveragePrecision


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = shapes.Detector()
        self.metric = MeanAveragePrecision(class_metrics=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-3)

    def training_step(self, batch):
        pictures, targets = batch
        return shapes.loss(self.model(pictures), targets)

    def validation_step(self, batch):
        pictures, targets = batch  # their `image_id` lets the metric drop the images that the sampler repeats
        self.metric.update(shapes.detections(self.model(pictures)), targets)

    def on_validation_epoch_end(self):
        result = self.metric.compute()  # over all ranks
        self.metric.reset()
        self.log("val/map", result["map"].to(self.device), sync_dist=True)
        by_class = zip(result["classes"].tolist(), result["map_per_class"].tolist(), strict=True)
        classes = ", ".join(f"{shapes.CLASSES[label - 1]} {ap:.3f}" for label, ap in by_class)
        self.print(f"epoch {self.current_epoch}: AP {result['map']:.3f} ({classes})")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    # Left to guess, Lightning imports mpi4py if it is installed, which raises RuntimeError where there is no libmpi.
    environment = TorchElasticEnvironment() if TorchElasticEnvironment.detect() else LightningEnvironment()
    trainer = lightning.Trainer(
        accelerator=arguments.device,
        devices=arguments.devices,
        plugins=[environment],
        max_epochs=arguments.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    size = 16 // arguments.devices
    trainer.fit(
        Module(),
        DataLoader(shapes.Shapes(512, seed=0), size, shuffle=True, collate_fn=shapes.collate),
        DataLoader(shapes.Shapes(101, seed=1), size, collate_fn=shapes.collate),
    )


if __name__ == "__main__":
    main()
