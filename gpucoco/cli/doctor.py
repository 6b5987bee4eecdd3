"""The command that checks an installation."""

from __future__ import annotations

import argparse
from typing import Any

from gpucoco.cli.outputs import print_result


def add_doctor_command(commands: Any) -> None:
    """Adds `doctor` to the subparsers."""
    doctor = commands.add_parser("doctor", help="say which device would be used, compile the kernels, and check them")
    doctor.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N; a GPU that is named must work")
    doctor.set_defaults(run=_examine)


def _examine(arguments: argparse.Namespace) -> list[str]:
    from gpucoco.doctor import examine

    for topic, finding in examine(arguments.device):
        print_result(f"{topic:<8} {finding}")
    return []
