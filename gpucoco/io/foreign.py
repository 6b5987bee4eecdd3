"""Names a file of another format by its first bytes. Nothing in such a file is ever loaded."""

import re

_FORMATS = {
    rb"\x80[\x02-\x05]|\([ld]p\d+\n|[\]}]q[\0\x01]": "a Python pickle, which is never loaded because it can run code",
    rb"\x93NUMPY": "a NumPy .npy file",
    rb"PK\x03\x04": "a zip archive, as torch.save and numpy.savez also write",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"\x89HDF": "an HDF5 file",
    rb"ARROW1": "an Arrow or Feather file",
    rb"SQLite format": "an SQLite database",
    rb"\x89GPUCOCO": "a gpucoco partial",
    rb"BZh\d": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb".{257}ustar(\0|  \0)": "a tar archive",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"\s*<[?!a-zA-Z]": "XML or HTML",
    rb"version https://git-lfs": "a Git LFS pointer, which git lfs pull replaces with the file",
}


def format_of(head: bytes) -> str | None:
    """Words that complete "it is ...", or None if the format is not known."""
    return next((words for pattern, words in _FORMATS.items() if re.match(pattern, head, re.DOTALL)), None)
