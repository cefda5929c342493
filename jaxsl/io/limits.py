"""The largest input that is read. Anything past these is refused before it fills the memory."""

from jaxsl.io.memory import require_memory

MOST_UNPACKED_BYTES, MOST_COLUMNS, MOST_ROWS = 2_000_000_000, 1_000_000, 20_000_000


def check_unpacked(size: int) -> None:
    """Refuse compressed data that hold this many bytes, if they are too many."""
    if size > MOST_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MOST_UNPACKED_BYTES / 1e9:g} GB.")
    require_memory(3 * size, f"Unpacking it, at {size / 1e9:.1f} GB or more,")


def check_shape(rows: float, columns: float, copies: int = 1) -> None:
    """Refuse a table that is too long or too wide, or whose copies in float64 cannot fit."""
    for size, most, what in ((rows, MOST_ROWS, "rows"), (columns, MOST_COLUMNS, "columns")):
        if size > most:
            raise ValueError(f"it has {size:,.0f} {what}, and the limit is {most:,}.")
    require_memory(8.0 * copies * rows * columns, f"A table of {rows:,.0f} by {columns:,.0f}")
