"""`jaxsl checkup`."""

import platform
from typing import Annotated, Any

from jaxsl._version import __version__
from jaxsl.cli.options import AsJson, option
from jaxsl.cli.output import finish


def checkup(
    n: Annotated[int, option("Run", "Weights.")] = 1001,
    chains: Annotated[list[int] | None, option("Run", "Sizes to time. Repeat it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check the accuracy of this machine's accelerator, and time it beside the CPU."""
    import jax

    from jaxsl.numerics.hardware import host_device
    from jaxsl.runs.checkup import accuracy, speed

    first = jax.local_devices()[0]
    versions = {"jaxsl": __version__, "jax": jax.__version__, "python": platform.python_version()}
    fields: dict[str, Any] = {"versions": versions, "device": first.device_kind, "speed": {}}
    lines = [f"{first.device_kind}, N = {n}, " + ", ".join(map(" ".join, versions.items()))]
    with jax.default_device(first):
        fields["accuracy"] = list(accuracy(n))
    for row in fields["accuracy"]:
        verdict = "ok" if row["passed"] else "FAILED"
        lines.append(f"{verdict:<8}{row['check']}: {row['found']:.4f}, for {row['expected']:.4f}")
    for device in dict.fromkeys([first, host_device() or first]):
        with jax.default_device(device):
            rows = fields["speed"][device.platform] = list(
                speed(n, tuple(chains or (128, 1024, 8192)))
            )
        form = "{chains} chains: {ms_a_sample:.3g} ms a sample, or {pairs:.0f} pairs of products"
        lines += [f"{device.platform:<8}{form.format(**row)}" for row in rows]
    finish("\n".join(lines), fields, as_json, all(row["passed"] for row in fields["accuracy"]))
