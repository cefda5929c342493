"""Binary weights: success against α, violated patterns, and how far SL is from exact."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import special

import jaxsl
from jaxsl import plots, theory

FACTORS = {
    "barrier": lambda n: jaxsl.LogBarrier(2),
    "designed": lambda n: jaxsl.designed_potential(),
    "designed-for-n": jaxsl.designed_potential,
    "cross-entropy": lambda n: jaxsl.CrossEntropy(10, 2),
}


def model(name: str, n: int | None = None) -> jaxsl.Model:
    return jaxsl.Model(jaxsl.Binary(), FACTORS[name](n))


def study(args: argparse.Namespace, name: str, n: int, **more: Any) -> pd.DataFrame:
    names = "instances", "chains", "method", "effort"
    given = {name: getattr(args, name) for name in names} | more
    key = jax.random.key(args.seed)
    frame = jaxsl.study(key, model(name, n), n, args.alphas, theory=False, **given)
    assert (frame.error == "").all(), frame.error.max()
    return frame


def unaided(result: jaxsl.Result) -> dict[str, int]:
    """The chains that are solved without last flips."""
    return {"unaided": int(result.solved.sum()) - result.summary(theory=False).repaired}


def half_point(alphas: list[float], shares: np.ndarray) -> str:
    """Where the solved share first falls through ½, by linear interpolation."""
    for k in range(1, len(alphas)):
        if shares[k - 1] >= 0.5 > shares[k]:
            return f"{np.interp(0.5, shares[[k, k - 1]], [alphas[k], alphas[k - 1]]):.3f}"
    return f"above {alphas[-1]}" if shares[-1] >= 0.5 else f"below {alphas[0]}"


def success(args: argparse.Namespace) -> None:
    size = 4 * len(args.n), 3.6
    panels = plt.subplots(1, len(args.n), figsize=size, squeeze=False, layout="constrained")[1][0]
    for (n, ax), name in itertools.product(zip(args.n, panels, strict=True), args.factors):
        frame = study(args, name, n, measure=unaided)
        counts = frame.groupby("alpha")[["chains", "solved", "unaided"]].sum()
        shares = (np.array(counts[k] / counts.chains) for k in ("solved", "unaided"))
        halves = " and unaided at ".join(half_point([*counts.index], x) for x in shares)
        print(f"{name}, N = {n}: half solved at α = {halves}\n{counts.T}", flush=True)
        plots.study(frame, "solved_share", ax=ax, label=name)
        ax.set(title=f"$N = {n}$", ylim=(-0.03, 1.03))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    plt.savefig(args.out, dpi=110)


def violated(args: argparse.Namespace) -> None:
    """The share of patterns that the soft cross-entropy violates, predicted and measured."""
    s = np.linspace(-3, 0, 601)
    for alpha in args.alphas:
        predicted = np.trapezoid(theory.stability_density(model("cross-entropy"), alpha, s), s)
        print(f"α = {alpha}: predicted {predicted:.4f}")
    for n in args.n:
        frame = study(args, "cross-entropy", n)
        shares = frame.mean_errors / (frame.alpha * n).round()
        print(f"N = {n}\n{shares.groupby(frame.alpha).agg(['mean', 'sem']).round(4)}", flush=True)


def exact_marginals(name: str, instance: jaxsl.Instance) -> np.ndarray | None:
    """By enumeration, for the barrier; None if there is no solution."""
    n, signed = instance.n, np.asarray(instance.patterns) * np.asarray(instance.labels)[:, None]
    w = 1 - 2 * ((np.arange(2**n)[:, None] >> np.arange(n)) & 1).astype(np.float32)
    s = w @ signed.T / n**0.5
    kept = (s > 0).all(axis=1)
    if not kept.any():
        return None
    return special.softmax(np.asarray(FACTORS[name](n).log_weight(s[kept])).sum(axis=1)) @ w[kept]


def marginals(args: argparse.Namespace) -> None:
    """The root mean square error of SL's ⟨wᵢ⟩, with the noise of finitely many chains taken out."""
    # At these sizes the defaults would add exact moves, which remove the error that is measured.
    sl_alone = {"method": "amp", "refine": 0, "effort": args.effort}
    for n in args.n:
        squares, solved = [], []
        for seed in range(args.seed, args.seed + args.instances):
            instance = jaxsl.random_instance(jax.random.key(seed), n, args.alphas[0])
            exact = exact_marginals("barrier", instance)
            if exact is not None:
                result = jaxsl.sample(
                    jax.random.key(1), model("barrier"), instance, args.chains, **sl_alone
                )
                w = result.weights[result.ok]
                squares.append(np.mean((w.mean(0) - exact) ** 2 - w.var(0) / len(w)))
                solved.append(result.ok.mean())
        distance = np.mean(squares) ** 0.5
        error = np.std(squares) / len(squares) ** 0.5 / (2 * distance)
        print(f"N = {n}: {distance:.3f} ± {error:.3f}, solved {np.mean(solved):.3f}", flush=True)


def overlaps(result: jaxsl.Result) -> dict[str, float]:
    """A column for each time of the run, and one for its overlap."""
    along = {"t": result.trajectory.times, "q": result.trajectory.overlap}
    return {f"{name}:{k}": x for name, values in along.items() for k, x in enumerate(values)}


def lag(args: argparse.Namespace) -> None:
    """How far 1 − q is from its prediction at worst, while that is above 0.02."""
    for name, n in itertools.product(args.factors, args.n):
        for alpha, rows in study(args, name, n, measure=overlaps).groupby("alpha"):
            times, overlap = (rows.filter(like=x).mean().to_numpy() for x in ("t:", "q:"))
            predicted = 1 - theory.sl_overlap(model(name, n), alpha, times).overlap
            excess = (1 - overlap) / predicted - 1
            print(f"{name}, N = {n}, α = {alpha}: {max(excess[predicted > 0.02], key=abs):+.0%}")


def main() -> None:
    experiments = {"success": success, "violated": violated, "marginals": marginals, "lag": lag}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--factors", nargs="+", choices=FACTORS, default=list(FACTORS)[:3])
    parser.add_argument("--method", choices=("amp", "anneal"), default="amp")
    parser.add_argument("--n", nargs="+", type=int, default=[501, 1001])
    parser.add_argument("--alphas", nargs="+", type=float, default=[0.62, 0.66, 0.68, 0.7, 0.74])
    parser.add_argument("--instances", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--chains", type=int, default=16)
    parser.add_argument("--effort", type=float, default=1.0)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/success.png"))
    args = parser.parse_args()
    experiments[args.experiment](args)


if __name__ == "__main__":
    main()
