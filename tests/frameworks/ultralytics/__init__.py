"""Runs before the package is imported, here and on each rank, so that it neither uses the network nor installs."""

import os
import shutil
import tempfile
from pathlib import Path

import matplotlib

_SETTINGS = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_SETTINGS.name)


def _stay_offline():
    from ultralytics import utils

    utils.SETTINGS.update({name: False for name, value in utils.SETTINGS.items() if value is True})
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copy(font, utils.USER_CONFIG_DIR / "Arial.ttf")  # A font that is missing would be downloaded.


_stay_offline()
