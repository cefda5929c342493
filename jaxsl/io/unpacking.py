"""The content of a file or a pipe, which may be compressed."""

import bz2
import gzip
import io
import lzma
import zlib
from pathlib import Path
from typing import Any

from jaxsl.io.limits import check_unpacked
from jaxsl.io.memory import require_memory

_OPENERS: dict[Any, Any] = {
    b"\x1f\x8b": gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}


def content_of(path: Path) -> tuple[bytes, Path | None]:
    """Its bytes, unpacked if they are gzip, bz2 or xz, and the path if it gives them again."""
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
