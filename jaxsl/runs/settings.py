"""A run's settings as plain data, and back."""

from typing import Any

import numpy as np

from jaxsl.sampling.localization.schedule import SCHEDULES


def settings_record(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as JSON values."""
    if isinstance(settings.get("schedule", ""), str):
        return settings
    schedule = settings["schedule"]
    kind = next(name for name, kind in SCHEDULES.items() if isinstance(schedule, kind))
    fields = {name: np.asarray(value).tolist() for name, value in vars(schedule).items()}
    return settings | {"schedule": {"kind": kind, **fields}}


def settings_from(record: dict[str, Any]) -> dict[str, Any]:
    """The settings that `settings_record` described."""
    if isinstance(record.get("schedule", ""), str):
        return record
    fields = dict(record["schedule"])
    return record | {"schedule": SCHEDULES[fields.pop("kind")](**fields)}


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """A stored record, with the settings that format 1 is too old to have, as they were then."""
    if record.get("refine") or record.get("draws"):
        record = {"geometry": "sphere", "budget": 0} | record
    return {"precision": "float32"} | record if "schedule" in record else record


def stages_of(record: dict[str, Any]) -> list[str]:
    """Those of a completed record of format 1 or 2, which do not name them."""
    first = record["drift"] if record["method"] == "hmc" else record["method"]
    return [name for name in (first, record.get("geometry")) if name]
