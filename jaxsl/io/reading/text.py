"""The lines of a text file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import zlib
from pathlib import Path

_GZIP = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def unpacked(path: Path) -> Path | bytes:
    """The content of a gzip file or a pipe. A plain file is left where it is."""
    with path.open("rb") as file:
        head = file.read(2)
        if head != _GZIP and path.is_file():
            return path
        content = head + file.read()
    try:
        return gzip.decompress(content) if head == _GZIP else content
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"the gzip data is damaged ({error}).") from error


def _decode(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return content.decode(encoding)
    if b"\0" in content[:4096]:
        head = content[:64]
        if not any(head[1::2]) or not any(head[::2]):  # UTF-16 without its mark
            return content.decode("utf-16-le" if head[0] else "utf-16-be")
        raise ValueError("it is not text, and not an NPY or NPZ file. Export it as CSV.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def split_lines(content: bytes) -> list[str]:
    """Every line, blank ones too, so that an index is a row number less one."""
    text = _decode(content).rstrip("\x1a")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii():
        text = text.replace("\u2212", "-").replace("\u00a0", " ")  # typeset minus and space
    return text.split("\n")
