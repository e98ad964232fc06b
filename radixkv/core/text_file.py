"""Reads a text file however an editor or a shell saved it."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from radixkv.core.errors import describe

MAX_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 18

_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word or zip file",
    b"{\\rtf": "rich text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def read_text(path: Path, *, allow_empty: bool = False) -> str:
    """Return the text with plain line ends, and without a byte-order mark or trailing spaces."""
    text = ""
    for chunk in text_chunks(path):
        if len(text := text + chunk) > MAX_BYTES:
            raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large")
    text = "\n".join(line.rstrip() for line in text.splitlines()).rstrip()
    if not (text or allow_empty):
        raise ValueError(f"{path} is empty")
    return text


def text_chunks(path: Path, *, may_be_cut: bool = False) -> Iterator[str]:
    """Stream the text, with plain line ends. If it `may_be_cut`, a last half letter goes."""
    decoder, line, encoding = None, 1, ""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for data in chain(_chunks(path), [] if may_be_cut else [b""]):
        if decoder is None:
            encoding = _encoding(path, data)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = newlines.decode(decoder.decode(data, not data), not data)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            name = encoding.removesuffix("-sig").upper()
            raise ValueError(
                f"{path}, line {line}, is not valid {name}: save it as UTF-8"
            ) from None
        if "\0" in text:
            raise ValueError(f"{path} has NUL bytes, so it is not text in UTF-8: save it as that")
        line += text.count("\n")
        yield text


def _encoding(path: Path, head: bytes) -> str:
    for start, kind in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise ValueError(f"{path} is {kind}: save it as plain text")
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with ExitStack() as opened:
            file = opened.enter_context(path.open("rb"))
            head = file.peek(8)
            for start, decompress in _COMPRESSIONS.items():
                if head.startswith(start):
                    file = opened.enter_context(decompress(file))
            while data := file.read(_CHUNK_BYTES):
                yield data
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"cannot read {path}: {describe(error)}") from None
