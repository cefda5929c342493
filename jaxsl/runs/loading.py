"""`load_result`: a run or a fit from its file."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.inference.transfer import fingerprint
from jaxsl.io.storage import records
from jaxsl.io.storage.archive import opened_archive
from jaxsl.io.storage.writing import PathLike
from jaxsl.models.model import Model
from jaxsl.runs.fitting.fitted import Fit
from jaxsl.runs.result import PER_CHAIN, Log, Result
from jaxsl.runs.settings import completed, settings_from, stages_of
from jaxsl.sampling.outcome import Trajectory


def load_result(path: PathLike, model: Model | None = None) -> Result:
    """Read a file written by `Result.save` or `--out`. Nothing is unpickled.

    A file holds no code, so a run with a prior, factor or potential of your own needs `model`.
    """
    with opened_archive(path, "run") as (header, arrays):
        return _unpacked(header, arrays, model)


def _unpacked(header: dict[str, Any], arrays: dict[str, np.ndarray], model: Model | None) -> Result:
    if model is None:
        try:
            model = records.from_record(header["model"])
        except records.NeedsCodeError as error:
            raise ValueError(f"{error}. Pass the model: load_result(path, model).") from None
    elif records.to_record(model) != header["model"]:
        raise ValueError(f"it was made with another model than {model!r}: {header['model']}")
    instance, settings = (
        records.unpack_instance(header["instance"], arrays),
        completed(header["settings"]),
    )
    shapes = [(settings["chains"], instance.n), *[(settings["chains"],)] * 3]
    if [arrays[name].shape for name in PER_CHAIN] != shapes or (
        settings.get("draws") and "draws" not in arrays
    ):
        raise ValueError("it is damaged: its arrays do not fit together.")
    log = header["report"]
    own: dict[str, Any] = {
        name: records.with_tuples(value) for name, value in header.get("fit", {}).items()
    }
    own |= {name: arrays[name] for name in PER_CHAIN}
    return (Fit if "fit" in header else Result)(
        **own,
        draws=arrays.get("draws"),
        stabilities=None,  # type: ignore[arg-type]
        trajectory=Trajectory._make(arrays[f"trajectory_{name}"] for name in Trajectory._fields),
        key=jax.random.wrap_key_data(jnp.asarray(arrays["key"]), impl=header["generator"]),
        model=model,
        instance=instance,
        settings=settings_from(settings),
        _log=Log.from_record(log if "stages" in log else log | {"stages": stages_of(settings)}),
        _fingerprint=fingerprint(instance),
    )
