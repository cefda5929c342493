"""Check fitted constants. The comment on each constant names its check."""

import argparse
import inspect

from benchmarks.constants import accuracy, solving, speed

CHECKS = {
    name.replace("_", "-"): function
    for module in (accuracy, solving, speed)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and name[0] != "_"
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=CHECKS)
    for name in parser.parse_args().checks:
        print(f"\n{name}: {inspect.getdoc(CHECKS[name])}\n")
        for row in CHECKS[name]():
            print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
