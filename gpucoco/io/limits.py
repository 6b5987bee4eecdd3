"""How large an input may be. docs/inputs.md states these limits."""

from gpucoco.errors import InvalidAnnotation

MOST_BYTES = 32 << 30
MOST_YAML_BYTES = 2 << 20  # The names of ImageNet's 21,841 classes take a third of this.
# Real results shrink to between a half and a fiftieth of their size, so only a degenerate file comes near this ratio.
MOST_EXPANSION = 200
FREE_EXPANSION_BYTES = 256 << 20


def check_size(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise InvalidAnnotation(f"{name}: it is over the limit of {MOST_BYTES:,} bytes; split it by image")


def check_expansion(stored_bytes: int, decoded_bytes: int, name: str) -> None:
    """Refuses a compressed file that would take far more memory than its size suggests."""
    limit = min(MOST_BYTES, max(FREE_EXPANSION_BYTES, MOST_EXPANSION * stored_bytes))
    if decoded_bytes > limit:
        raise InvalidAnnotation(
            f"{name}: it expands to over {limit:,} bytes, the limit for a compressed file of {stored_bytes:,} bytes. "
            "Give it as uncompressed JSON, or split it by image"
        )
