"""`random_instance`: drawing patterns where there is room for them."""

from typing import Literal

from jaxtyping import PRNGKeyArray

from jaxsl.io.memory import device_memory, require_memory, room_for_patterns
from jaxsl.models.covariance import Covariance, checked_covariance, for_size
from jaxsl.models.instance import Instance, Teacher
from jaxsl.models.parameters import count, positive
from jaxsl.models.random import draw_instance
from jaxsl.numerics.hardware import default_device, host_device, platform, working_on
from jaxsl.numerics.padding import padded_rows
from jaxsl.sampling.keys import as_key


def check_kinds(entries: str, teacher: Teacher | None) -> None:
    if entries not in ("gaussian", "binary"):
        raise ValueError(f'entries must be "gaussian" or "binary", not {entries!r}.')
    if teacher is not None and not isinstance(teacher, Teacher):
        raise TypeError(f"teacher must be a Teacher or None, not {teacher!r}.")


def random_instance(
    key: PRNGKeyArray,
    n: int,
    alpha: float,
    teacher: Teacher | None = None,
    entries: Literal["gaussian", "binary"] = "gaussian",
    *,
    covariance: Covariance = None,
) -> Instance:
    """Draw round(α·n) patterns with independent entries, standard normal or ±1, in float32.

    The labels are random, or come from `teacher`, whose weights are kept in `.teacher_weights`.
    A teacher with a channel gives targets instead.

    Args:
        covariance: of a pattern: a matrix, or a vector of variances that share the coordinates
            equally. The instance remembers it, and both SL and the summary's theory use it.
    """
    n = count("n", n)
    m = round(float(positive("alpha", alpha)) * n)
    if m == 0:
        raise ValueError(f"alpha = {alpha} and n = {n} give no pattern. Raise one of them.")
    check_kinds(entries, teacher)
    covariance = for_size(checked_covariance(covariance), n)
    # Patterns that one device cannot hold stay on the host, until a run cuts them into blocks.
    fits = 4 * m * n <= room_for_patterns(default_device())
    with working_on(None if fits else host_device()), device_memory():
        if platform() == "cpu":
            require_memory(4 * m * n, f"An instance with N = {n} and M = {m}")
        rows, binary = padded_rows(m, n), entries == "binary"
        return draw_instance(as_key(key), (m, n), rows, binary, teacher, covariance)
