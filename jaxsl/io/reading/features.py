"""From a table's feature columns to patterns: categories, missing cells, and a row of totals."""

import dataclasses
from typing import Any

import numpy as np

from jaxsl.io.files import check_shape
from jaxsl.io.reading.cells import Column, declared_category, known_category, read_column
from jaxsl.io.reading.table import Problem, Reading, Sheet
from jaxsl.models.layout import Layout

# The message suggests dropping the incomplete rows if they are at most this share.
_FEW_ROWS = 0.1
# A total may be off its sum by this share, since it was rounded.
_ROUNDED = 2e-3


def ends_in_totals(table: Sheet) -> bool:
    """Whether the last row has the sums of at least half of the columns that it has numbers for."""
    above, last = table.numbers[:-1], table.numbers[-1]
    filled = np.flatnonzero(np.isfinite(last))
    named = any("total" in str(cells[-1]).casefold() for cells in table.texts.values())
    if len(above) < (2 if named else 5) or not filled.size:
        return False
    if not (named or 2 * np.sum(last > np.fmax.reduce(above[:100], axis=0)) >= filled.size):
        return False
    sums, tops = np.nansum(above, axis=0, where=np.isfinite(above)), np.fmax.reduce(above, axis=0)
    matches = (
        (np.abs(sums - last) <= _ROUNDED * np.abs(last)) & (named | (last > tops)) & (last != 0)
    )
    return bool(matches[filled].sum() >= (1 if named else max(2, filled.size / 2)))


def read_features(
    table: Sheet, features: list[int], forced: set[int], request: Reading
) -> tuple[dict[int, Column], list[Problem]]:
    """Those of the columns that are not plain finite numbers. The `forced` ones are categories."""
    like, found, problems = request.like, {}, []
    known = dict(zip(features, like.levels, strict=True)) if like and like.levels else {}
    finite = np.isfinite(table.numbers).all(axis=0)
    for k in features:
        # Levels of 0 and 1, or of ±1, mean as numbers what they mean as a category.
        declared = k in table.categories and like is None
        values = set(table.numbers[:, k].tolist()) if declared and finite[k] else {np.nan}
        column: Column | Problem
        if levels := known.get(k):
            column = known_category(table, k, levels)
        elif k in forced or (declared and not (values <= {0, 1} or values <= {-1, 1})):
            column = declared_category(table, k, request.ignore_case)
        elif finite[k]:
            continue
        else:
            column = read_column(table, k, request, amounts=like is not None)
        if not isinstance(column, Problem) and like is None and np.isnan(column.values).all():
            column = Problem(f"{table.title(k)} has no values.", "drop", table.selector(k))
        if isinstance(column, Problem):
            problems.append(column)
        else:
            found[k] = column
    return found, problems


def missing_cells(
    table: Sheet, columns: dict[int, Column], unlabelled: np.ndarray
) -> list[Problem]:
    """A problem for each column that has any."""
    gaps = {k: np.isnan(x.values) for k, x in columns.items() if np.isnan(x.values).any()}
    lost = np.any([unlabelled, *gaps.values()], axis=0).mean()
    problems = []
    for k, rows in gaps.items():
        place, cell = table.cell(int(rows.argmax()), k)
        words = f"{place} is {'NaN' if cell.lower() == 'nan' else repr(cell) if cell else 'empty'}"
        words += (
            f": {rows.sum()} of its cells are missing." if rows.sum() > 1 else ", so it is missing."
        )
        problems.append(Problem(words, "missing", "drop" if lost <= _FEW_ROWS else "mean"))
    return problems


def _among(column: Column, rows: np.ndarray) -> Column:
    """With the levels that these rows have."""
    if column.levels is None:
        return column
    used = np.unique(column.values[rows & ~np.isnan(column.values)])
    values = np.where(np.isnan(column.values), np.nan, np.searchsorted(used, column.values))
    return Column(values, tuple(column.levels[int(k)] for k in used))


def _expanded(column: Column) -> np.ndarray:
    """A category has a column for each level but its first."""
    values = column.values[:, None]
    if column.levels is None:
        return values
    return np.where(np.isnan(values), np.nan, values == np.arange(1, len(column.levels))[None])


def encode(
    table: Sheet,
    features: list[int],
    columns: dict[int, Column],
    unlabelled: np.ndarray,
    request: Reading,
    layout: Layout,
) -> tuple[np.ndarray, np.ndarray, Layout]:
    """The patterns, which rows they are, and the layout with their levels and what fills a gap."""
    rows, like, notes = ~unlabelled, request.like, [*layout.notes]
    gaps = np.array([np.isnan(column.values) for column in columns.values()]).reshape(-1, len(rows))
    rows &= ~gaps.any(axis=0) | (request.missing != "drop")
    if not rows.any():
        raise ValueError("every row has a missing cell. Give missing='mean' (--missing mean).")
    kept: Any = slice(None) if rows.all() else rows
    if not columns:  # then they are not copied, where that can be helped
        block = slice(min(features, default=0), max(features, default=-1) + 1)
        chosen = block if features == [*range(block.start, block.stop)] else features
        whole = chosen == slice(0, table.numbers.shape[1]) and rows.all()
        patterns = table.numbers if whole else table.numbers[:, chosen][kept]
    else:
        every = [columns.get(k) or Column(table.numbers[:, k]) for k in features]
        every = every if like else [_among(column, rows) for column in every]
        check_shape(len(rows), sum(len(column.levels or "1") for column in every), copies=2)
        patterns = np.hstack([_expanded(column)[kept] for column in every], dtype=float)
        if any(column.levels for column in every):
            layout = dataclasses.replace(layout, levels=tuple(column.levels for column in every))
        for k, (values, own, unit) in zip(features, every, strict=True):
            if own:
                notes.append(f"{table.title(k)} is a category, whose reference level is {own[0]!r}")
            if unit:
                notes.append(f"{table.title(k)} was read as {unit}")
            if lone := [x for j, x in enumerate(own or ()) if np.sum(values[kept] == j) == 1]:
                notes.append(f"{table.title(k)} has levels on one row only: {', '.join(lone[:5])}")
    filled, dropped = int(gaps[:, kept].sum()), int((~rows).sum())
    if request.missing == "mean":
        means = np.array(like.fill) if like else np.nanmean(patterns, axis=0, dtype=float)
        patterns = np.where(np.isnan(patterns), means[None], patterns) if filled else patterns
        layout = dataclasses.replace(layout, fill=tuple(means.tolist()))
    notes += [f"rows with a missing cell were left out: {dropped} of {len(rows)}"] * bool(dropped)
    notes += [f"missing cells were filled with their column's mean: {filled}"] * bool(filled)
    counts = {"rows_dropped": dropped, "cells_filled": filled}
    return patterns, rows, dataclasses.replace(layout, notes=tuple(notes), **counts)  # type: ignore[arg-type]
