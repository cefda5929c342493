"""Numbers that are written with thousands separators, as percentages, or as durations."""

import re

_TIME_UNIT = r"(days?|hours?|hrs?|min(ute)?s?|sec(ond)?s?)"
_DURATION = re.compile(
    rf"(-?\d+ days?,? )?[+-]?\d+:\d\d:\d\d(\.\d+)?|(-?\d+(\.\d+)? ?{_TIME_UNIT} ?)+", re.A
)


def _grouped(words: list[str], decimal: str) -> tuple[float, ...] | None:
    """Return their values, if all are numbers with this decimal mark."""
    marks, point = "[,' ’]" if decimal == "." else "[.' ’]", re.escape(decimal)
    form = re.compile(rf"[+-]?([1-9]\d?\d?({marks})\d{{3}}(\2\d{{3}})*|\d+)({point}\d+)?", re.A)
    if not all(map(form.fullmatch, words)):
        return None
    return tuple(float(re.sub(marks, "", word).replace(decimal, ".")) for word in words)


def with_thousands(words: list[str], decimal: str | None) -> list[tuple[float, ...]]:
    """Return each way to read these words as numbers that may have thousands separators."""
    return [*dict.fromkeys(filter(None, (_grouped(words, mark) for mark in decimal or ".,")))]


def with_units(words: list[str], decimal: str | None) -> tuple[tuple[float, ...], str | None]:
    """Return the values and the unit of percentages or durations, and else no values."""
    import pandas as pd

    if all(word.endswith("%") for word in words):
        readings = with_thousands([word[:-1].strip() for word in words], decimal)
        if readings:  # a percentage such as 1.250 is far likelier than one of thousands
            return tuple(x / 100 for x in min(readings, key=max)), "fractions, so that 100% is 1"
    if all(map(_DURATION.fullmatch, words)):
        spans = pd.to_timedelta([word.replace("hrs", "hr") for word in words], errors="coerce")
        if not spans.hasnans:
            return tuple(spans.total_seconds()), "seconds"
    return (), None
