"""Runs a module or script under torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(ranks, *command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    run = subprocess.run(
        [*launcher, *map(str, command)],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout
