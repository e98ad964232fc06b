"""Reads a text file however an editor or a shell saved it."""

import codecs
import gzip
import zlib
from pathlib import Path

MAX_BYTES = 16 << 20

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a Word or zip file", b"{\\rtf": "rich text"}


def read_text(path: Path, *, allow_empty: bool = False) -> str:
    """Return the text with plain line ends, and without a byte-order mark or trailing spaces."""
    data = _read(path)
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise ValueError(f"{path} is {kind}: save it as plain text")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise ValueError(f"{path}, line {line}, is not valid {name}: save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, so it is not text in UTF-8: save it as that")
    text = "\n".join(line.rstrip() for line in text.splitlines()).rstrip()
    if not (text or allow_empty):
        raise ValueError(f"{path} is empty")
    return text


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large")
    return data
