"""Open a user's file as bytes, as text, or as NumPy arrays.

Input beyond the limits on size is refused before it fills the memory. Nothing is ever unpickled.
"""

import bz2
import gzip
import io
import lzma
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxsl.backend.hardware import require_memory

MOST_UNPACKED_BYTES, MOST_COLUMNS, MOST_ROWS = 2_000_000_000, 1_000_000, 20_000_000
# An NPY file, a ZIP archive and an empty ZIP archive begin with these bytes.
NUMPY_MARKS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")

# A compressed file is told by its first bytes.
_OPENERS: dict[tuple[bytes, ...], Callable[[BinaryIO], io.BufferedIOBase]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\0",): lzma.open,
}
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254"]
# Below this confidence, chardet has seen too few letters to tell Windows' code pages apart.
_LEAST_CONFIDENCE = 0.015


def check_unpacked(size: int) -> None:
    """Refuse compressed data that unpack to `size` bytes, if the limit or the memory is less."""
    if size > MOST_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MOST_UNPACKED_BYTES / 1e9:g} GB.")
    require_memory(3 * size, f"Unpacking it, at {size / 1e9:.1f} GB or more,")


def check_shape(rows: float, columns: float, copies: int = 1) -> None:
    """Refuse a table that is too long or too wide, or whose copies in float64 cannot fit."""
    for size, most, what in ((rows, MOST_ROWS, "rows"), (columns, MOST_COLUMNS, "columns")):
        if size > most:
            raise ValueError(f"it has {size:,.0f} {what}, and the limit is {most:,}.")
    require_memory(8.0 * copies * rows * columns, f"A table of {rows:,.0f} by {columns:,.0f}")


def content_of(path: Path) -> tuple[bytes, Path | None]:
    """Return a file's bytes, unpacked if they are gzip, bz2 or xz, and a path that holds them.

    The path is None if reading it again would not give these bytes, as for a compressed file or a
    pipe.
    """
    require_memory(2 * path.stat().st_size, f"Reading {path}")
    content = path.read_bytes()
    opener = next((x for mark, x in _OPENERS.items() if content.startswith(mark)), None)
    if opener is None:
        return content, path if path.is_file() and path.parent.name not in ("dev", "fd") else None
    unpacked = io.BytesIO()
    try:
        with opener(io.BytesIO(content)) as file:
            while unpacked.write(file.read(1 << 24)):
                check_unpacked(unpacked.tell())
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ValueError(f"the {opener.__module__} data is damaged ({error}).") from error
    return unpacked.getvalue(), None


def load_numpy(file: BinaryIO) -> np.ndarray | dict[str, np.ndarray]:
    """Return the array of an open NPY file, or all the arrays of an NPZ file by their names."""
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                require_memory(sum(x.file_size for x in loaded.zip.filelist), "The NPZ file")
                # NumPy stops short of the checksum if a damaged shape asks for less than is there.
                if loaded.zip.testzip() is not None:
                    raise ValueError("a checksum is wrong")
                arrays = dict(loaded)
    except MemoryError as error:
        raise MemoryError(f"A NumPy file is too large, or is damaged. {error}") from error
    except Exception as error:  # zipfile and NumPy's parser of headers raise a dozen kinds.
        if "Object arrays" in str(error):
            raise ValueError(
                "it holds Python objects, which would have to be unpickled. Save plain numbers."
            ) from error
        raise ValueError("it is not a NumPy file, or it is damaged or cut short.") from error
    if not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise ValueError("it is a ZIP archive, or damaged, and not an NPZ file. Unpack it first.")
    return arrays


def as_text(content: bytes, encoding: str | None) -> str:
    """Decode bytes, with the encoding that chardet detects if none is given.

    Every line of the result ends in a line feed. Typeset minus signs and no-break spaces become
    plain ones.
    """
    import chardet

    if encoding is None:
        told = chardet.detect(content, max_bytes=8_000_000, include_encodings=_ENCODINGS)
        encoding = told["encoding"] if told["confidence"] >= _LEAST_CONFIDENCE else None
    try:
        text = content.decode(encoding or "cp1252")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"it is not text, or needs another --encoding: {error}.") from error
    if "\0" in text:
        raise ValueError("it is not text, or needs another --encoding: it holds a zero byte.")
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\u2212", "-").replace("\u00a0", " ")
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return text if text.endswith("\n") else text + "\n"


def is_verbatim(content: bytes, text: str) -> bool:
    """Return whether `as_text` made this text from these bytes without changing any."""
    same_length = len(text) == len(content) and content.endswith(b"\n")
    return same_length and content.isascii() and b"\r" not in content
