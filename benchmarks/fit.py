"""`jaxsl fit`: a command beside JAX's start, and a large table beside the peers."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.jobs.commands import run
from benchmarks.timing import machine

# The processor seconds of a first fit, of a later one and of the peer's, and what the first adds to
# the peak memory of the process, over the size of the table.
_LARGE = """
import resource, sys, time
import jax, jaxsl, numpy as np
from sklearn.linear_model import BayesianRidge
from statsmodels.api import Logit
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
def seconds(call):
    began = time.process_time()
    call()
    return time.process_time() - began
rng, m, logistic = np.random.default_rng(0), int(sys.argv[1]), sys.argv[2] == "logistic"
x = rng.standard_normal((m, 200))
y = x @ rng.normal(0, 0.1, 200) + rng.logistic(size=m)
y = y > 0 if logistic else y
def ours(rows=m):
    assert jaxsl.fit(jax.random.key(0), x[:rows], labels=y[:rows]).summary().converged
ours(4000)
before, first = peak(), seconds(ours)
memory, ones = (peak() - before) / x.nbytes, np.c_[x, np.ones(m)]
def theirs():
    return Logit(y, ones).fit(disp=False) if logistic else BayesianRidge().fit(x, y)
print(first, *np.median([[seconds(ours), seconds(theirs)] for _ in range(3)], axis=0), memory)
"""


def credit_like(path: Path) -> None:
    """A table of the shape of the German credit data: 1,000 rows, 13 categories and 7 numbers."""
    rng, sizes = np.random.default_rng(0), (4, 5, 10, 5, 5, 4, 3, 4, 3, 3, 4, 2, 2)
    codes = np.transpose([rng.integers(size, size=1000) for size in sizes])
    frame = pd.DataFrame(np.c_[codes, rng.integers(100, size=(1000, 7))])
    field = (frame - frame.mean()) / frame.std() @ rng.normal(0, 0.3, 20)
    frame[[*range(13)]] = "A" + frame[[*range(13)]].astype(str)
    frame[20] = 1 + (field + rng.logistic(size=1000) > 1)
    frame.to_csv(path, header=False, index=False)


def repeated(table: list[str], cache: str, rounds: int) -> str:
    line, start = ["-m", "jaxsl", "fit", *table], ["-c", "import jax; jax.devices()"]
    first = run(line, cache)[0]
    turns = [[run(x, cache)[0] for x in ([*line, f"--seed={k}"], start)] for k in range(rounds)]
    again, floor = np.median(turns, axis=0)
    return f"first {first:.3g} s, repeated {again:.3g}, JAX {floor:.3g}, ratio {again / floor:.3g}"


def large(kind: str, cache: str) -> str:
    (_, tenth, *_), (first, ours, theirs, memory) = (
        np.array(run(["-c", _LARGE, str(m), kind], cache)[1].split(), float)
        for m in (10_000, 100_000)
    )
    figures = first, ours, theirs, ours / theirs, ours / tenth, memory
    return f"| {kind} | " + " | ".join(f"{x:.3g}" for x in figures) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", help="a table to time, in place of a simulated one")
    parser.add_argument("--label-column", default="20")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--parts", nargs="+", default=["repeated", "large"])
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        if "repeated" in args.parts:
            credit_like(simulated := Path(folder, "credit.csv"))
            table = [args.file or str(simulated), "--label-column", args.label_column]
            print(repeated(table, folder, args.rounds), flush=True)
        if "large" in args.parts:
            print("| 100,000 × 200 | first | later | peer | ratio | over 10,000 rows | memory |")
            for kind in ("logistic", "linear"):
                print(large(kind, folder), flush=True)


if __name__ == "__main__":
    main()
