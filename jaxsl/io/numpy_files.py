"""Opening NPY and NPZ files. Nothing is ever unpickled."""

import zipfile
import zlib
from typing import Any

import numpy as np


def load_numpy(file: Any) -> np.ndarray | dict[str, np.ndarray]:
    """The array of an NPY file, or all the arrays of an NPZ file."""
    try:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "Object arrays" in str(error):
            raise ValueError(
                "it holds Python objects, which would have to be unpickled. Save plain numbers."
            ) from error
        raise ValueError("it is not a NumPy file, or it is damaged or cut short.") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError("it is a ZIP archive or a spreadsheet, not an NPZ file. Export it as CSV.")
    return arrays
