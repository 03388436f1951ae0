"""Runs suites of benchmarks, and prints their tables. Times are in milliseconds."""

import argparse
import subprocess
from pathlib import Path

# Each suite's environment.
SUITES = {
    **dict.fromkeys(["table", "network", "growth", "crowded", "timeline", "scale"], "bench"),
    "function": "latest",
    "torch": "torch",
    "ray": "torch",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--launches", type=int, default=5, help="for each contender")
    parser.add_argument("--ranks", type=int, default=2, help="for the table")
    parser.add_argument("--plot", type=Path, help="an SVG file for the table's ratios")
    parser.add_argument("--here", action="store_true", help="use this Python for every suite")
    parser.add_argument("names", nargs="*", help=f"{', '.join(SUITES)}, or rows of the table")
    options = parser.parse_args()
    options.cases = [name for name in options.names if name not in SUITES]
    suites = [name for name in options.names if name in SUITES]
    for suite in suites or (["table"] if options.cases else SUITES):
        if options.here:
            import against_horovod
            import against_others

            getattr(against_horovod if SUITES[suite] == "bench" else against_others, suite)(options)
            continue
        command = [Path(__file__).parents[1] / "python", SUITES[suite], __file__, "--here", suite]
        command += [f"--launches={options.launches}", f"--ranks={options.ranks}", *options.cases]
        subprocess.run(command + [f"--plot={options.plot}"] * bool(options.plot), check=True)


if __name__ == "__main__":
    main()
