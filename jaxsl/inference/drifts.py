"""The drift for each combination of options."""

from typing import Any, Literal

from jaxsl.catalog import check_choice
from jaxsl.inference.amp import Amp, SiteAmp
from jaxsl.inference.amp_bfloat16 import Bfloat16Amp
from jaxsl.inference.drift import Drift
from jaxsl.inference.vamp import Vamp

Variances = Literal["scalar", "site"]
DRIFTS = ("amp", "vamp")
DRIFT_KINDS: dict[tuple[str, str, str], type[Drift]] = {
    ("amp", "scalar", "float32"): Amp,
    ("amp", "scalar", "bfloat16"): Bfloat16Amp,
    ("amp", "site", "float32"): SiteAmp,
    ("vamp", "scalar", "float32"): Vamp,
}


def drift_kind(name: str, variances: str, precision: str = "float32") -> Any:
    """The class, which is built from `Patterns`. A combination that has none is refused."""
    check_choice("variances", variances, ("scalar", "site"))
    check_choice("precision", precision, ("float32", "bfloat16"))
    if (name, variances, precision) in DRIFT_KINDS:
        return DRIFT_KINDS[name, variances, precision]
    if precision == "bfloat16":
        raise ValueError("Only AMP with scalar variances can take its products in bfloat16.")
    raise ValueError('VAMP has scalar variances only. Use variances="site" with method="amp".')
