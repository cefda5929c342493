"""`jaxsl design`."""

from pathlib import Path
from typing import Annotated

import jaxsl
from jaxsl.cli.options import AsJson, ModelFlags, PriorName, option
from jaxsl.cli.output import finish


def design(
    prior: Annotated[
        PriorName, option("Model", "binary, or spherical with κ < 0.")
    ] = PriorName.binary,
    kappa: Annotated[float, option("Model", "The hard margin κ.")] = 0.0,
    n: Annotated[
        int | None, option("Model", "Design for this many binary weights, not for N → ∞.")
    ] = None,
    steps: Annotated[int, option("Run", "The most training steps.")] = 120,
    out: Annotated[Path | None, option("Output", "Save it, for `sample --potential`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Design a potential with a high SL threshold. This takes minutes."""
    from jaxsl.io.storage.records import to_record
    from jaxsl.runs.progress import progress_bar

    with progress_bar("Designing", None) as report:
        found = jaxsl.theory.design_potential(
            ModelFlags(prior).build().prior, kappa, n=n, steps=steps, report=report
        )
    if out is not None and found.converged:
        jaxsl.save_potential(out, found.factor)
    fields = {
        name: getattr(found, name)
        for name in ("threshold", "initial_threshold", "converged", "reason")
    }
    fields["potential"] = to_record(found.factor.fn)
    finish(
        "\n".join(f"{name:<19}{value}" for name, value in fields.items()),
        fields,
        as_json,
        found.converged,
    )
