"""What the calls that retain, release, forget and clear give back.

To an operator a retained prefix is a pin. It is not one of the tree's pins, which belong to copies.
"""

from dataclasses import dataclass

from radixkv.core.arguments import MAX_RETENTION_S

MAX_PIN_LABEL_LENGTH = 128


@dataclass(frozen=True)
class PinnedPrefix:
    """A retention, without its tokens."""

    label: str | None
    model: str
    """The model's name."""
    model_id: str
    """What its engine gave to `attach`."""
    tenant: str
    """The salt as `tenant_name` shows it, which may be a secret."""
    tenant_label: str
    """Its stand-in, which is not."""
    user: str | None
    """The adapter or subsalt, shown in the same way."""
    tokens: int
    stored_tokens: int
    """How many of them a lookup now finds in RAM or on disk."""
    bytes: int
    """What all its blocks take, on all ranks, once they are stored."""
    until: float | None
    """In seconds since the epoch, or None if it never ends."""


@dataclass(frozen=True)
class Retained:
    tokens: int = 0
    """The leading tokens that the retention covers, whether they are stored now or later."""
    stored_tokens: int = 0
    refusal: str | None = None
    """Why it does not cover all the whole blocks that were asked for."""


@dataclass(frozen=True)
class Released:
    pins: int = 0
    tokens: int = 0
    """Of the longest of them."""


@dataclass(frozen=True)
class Removed:
    """What a forget or a clear took."""

    blocks: int = 0
    pins: int = 0
    kept_tokens: int = 0
    """After a forget: the leading tokens that stay, since others share them or a pin names them."""
    matched: tuple[str, ...] = ()
    """After a clear by names: whom the salt meant, such as `user alice of tenant acme`."""
    is_partial: bool = False
    """After a forget: see `PARTIAL_FORGET`."""


PARTIAL_FORGET = (
    "the shared tier has too many objects to search, so it keeps any continuation that this "
    "machine lacks, until that expires: forget the whole conversation, or clear its salt"
)


def is_lasting_pin(seconds: float, label: str | None) -> bool:
    """Any other is a hint."""
    return label is not None or seconds > MAX_RETENTION_S


def checked_pin_label(label: object) -> str:
    is_text = isinstance(label, str) and label.isprintable()
    if not (is_text and 0 < len(str(label)) <= MAX_PIN_LABEL_LENGTH):
        raise ValueError(
            f"label must be 1 to {MAX_PIN_LABEL_LENGTH} printable characters, not {label!r:.40}"
        )
    return str(label)
