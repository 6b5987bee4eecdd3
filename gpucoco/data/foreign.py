"""Names a file of another format by its first bytes. Nothing in such a file is ever loaded."""

import re

_XML_START = rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?"
_LABEL_FORMATS = {
    _XML_START + rb"<annotations>\s*<(version|meta|image|track)\b": "CVAT's own XML, which CVAT also exports as COCO",
    _XML_START + rb"<annotation\b.*<pt\b": "LabelMe's XML",
    _XML_START + rb"<annotation\b": "one image's Pascal VOC XML",
}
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
    **_LABEL_FORMATS,
    rb"\s*<[?!a-zA-Z]": "XML or HTML",
    rb"version https://git-lfs": "a Git LFS pointer, which git lfs pull replaces with the file",
}


def format_of(head: bytes, formats: dict[bytes, str] = _FORMATS) -> str | None:
    """Words that complete "it is ...", or None if the format is not known."""
    return next((words for pattern, words in formats.items() if re.match(pattern, head, re.DOTALL)), None)


def labels_format_of(data: bytes) -> str | None:
    """`format_of` for the files of labelling tools, of which some are JSON."""
    return "LabelMe's JSON" if re.search(rb'"shapes"\s*:', data) else format_of(data, _LABEL_FORMATS)
