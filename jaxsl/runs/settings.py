"""A run's settings as plain data, and back."""

from typing import Any

import numpy as np

from jaxsl.sampling.localization.schedule import SCHEDULES


def settings_record(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as JSON values."""
    if "schedule" not in settings:
        return settings
    schedule = settings["schedule"]
    kind = next(name for name, kind in SCHEDULES.items() if isinstance(schedule, kind))
    fields = {name: np.asarray(value).tolist() for name, value in vars(schedule).items()}
    return settings | {"schedule": {"kind": kind, **fields}}


def settings_from(record: dict[str, Any]) -> dict[str, Any]:
    """The settings that `settings_record` described."""
    if "schedule" not in record:
        return record
    fields = dict(record["schedule"])
    return {"precision": "float32"} | record | {"schedule": SCHEDULES[fields.pop("kind")](**fields)}
