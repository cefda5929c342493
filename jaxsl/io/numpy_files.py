"""Opening NPY and NPZ files. Nothing is ever unpickled."""

import warnings
from typing import Any

import numpy as np

from jaxsl.io.memory import require_memory

NUMPY_MARKS = (b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")


def _arrays(file: Any) -> Any:
    loaded = np.load(file, allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    with loaded:
        require_memory(sum(member.file_size for member in loaded.zip.filelist), "The NPZ file")
        # NumPy stops short of the checksum if a damaged shape asks for less than is there.
        if loaded.zip.testzip() is not None:
            raise ValueError("a checksum is wrong")
        return dict(loaded)


def load_numpy(file: Any) -> Any:
    """The array of an open NPY file, or the dictionary of all the arrays of an NPZ file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            arrays = _arrays(file)
    except MemoryError as error:
        raise MemoryError(f"A NumPy file is too large, or is damaged. {error}") from error
    except Exception as error:  # zipfile and NumPy's parser of headers raise a dozen kinds
        if "Object arrays" in str(error):
            raise ValueError(
                "it holds Python objects, which would have to be unpickled. Save plain numbers."
            ) from error
        raise ValueError("it is not a NumPy file, or it is damaged or cut short.") from error
    if isinstance(arrays, dict) and not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise ValueError("it is a ZIP archive, or damaged, and not an NPZ file. Unpack it first.")
    return arrays
