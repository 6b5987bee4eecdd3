"""A trainer whose two ranks run on the CPU. Ultralytics launches them itself, as it does for several GPUs."""

from unittest import mock

import torch
from ultralytics.engine import validator
from ultralytics.utils import RANK

from gpucoco.integrations import ultralytics as ours


class TrainerOnTwoRanks(ours.DetectionTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.world_size, self.ddp = 2, RANK == -1

    def _setup_ddp(self):
        torch.distributed.init_process_group("gloo")

    def _setup_train(self):
        wrap = torch.nn.parallel.DistributedDataParallel.__init__

        def without_device_ids(*args, device_ids, **kwargs):
            wrap(*args, **kwargs)

        with mock.patch.object(torch.nn.parallel.DistributedDataParallel, "__init__", without_device_ids):
            super()._setup_train()

    def final_eval(self):
        """A rank would load the best weights onto its GPU."""
        real = validator.AutoBackend
        with mock.patch.multiple(
            validator,
            get_torch_device_backend=lambda _: mock.Mock(current_device=lambda: 0),
            AutoBackend=lambda **options: real(**options | {"device": self.device}),
        ):
            super().final_eval()
        if RANK == 0:
            torch.save(self.validator.metrics, self.save_dir / "results.pickle")
