"""Runs suites of benchmarks, and prints their tables. Times are in milliseconds."""

import argparse
import importlib
import subprocess
from pathlib import Path

# Each suite's environment, and its module.
SUITES = {
    **dict.fromkeys(["table", "overhead", "timeline", "scale"], ("bench", "against_horovod")),
    **dict.fromkeys(["links", "bbr", "network", "projection"], ("bench", "on_links")),
    **dict.fromkeys(["accuracy", "race"], ("bench", "fewer_bytes")),
    "tables": ("bench", "sharded_tables"),
    "addons": ("addons", "sharded_tables"),
    "function": ("latest", "against_others"),
    **dict.fromkeys(["torch", "zero", "ray"], ("torch", "against_others")),
    "recovery": ("torch", "elastic_jobs"),
    **dict.fromkeys(["restarts", "kills"], ("latest", "elastic_jobs")),
    "carriers": ("bench", "elastic_jobs"),
    **dict.fromkeys(["xla", "xla_overlap"], ("latest", "with_xla")),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="of turns, for each case")
    parser.add_argument("--launches", type=int, default=5, help="where launches or seeds differ")
    parser.add_argument("--setting", action="append", help="of Horovod; default: all")
    parser.add_argument("--ranks", type=int, default=2, help="for the table")
    parser.add_argument("--hosts", type=int, choices=[2, 4, 8], action="append", help="for links")
    parser.add_argument("--plot", type=Path, help="an SVG file for the table, or for `race`")
    parser.add_argument("--commit", help="an earlier one, to take turns in `table` and `torch`")
    parser.add_argument("--here", action="store_true", help="use this Python for every suite")
    parser.add_argument("names", nargs="*", help=f"{', '.join(SUITES)}, or rows of the table")
    options = parser.parse_intermixed_args()
    options.hosts = options.hosts or [2, 4, 8]
    options.cases = [name for name in options.names if name not in SUITES]
    suites = [name for name in options.names if name in SUITES]
    for suite in suites or (["table"] if options.cases else SUITES):
        environment, module = SUITES[suite]
        if options.here:
            getattr(importlib.import_module(module), suite)(options)
            continue
        command = [Path(__file__).parents[1] / "python", environment, __file__, "--here", suite]
        command += [f"--launches={options.launches}", f"--ranks={options.ranks}", *options.cases]
        command += [
            f"--rounds={options.rounds}",
            *(f"--setting={x}" for x in options.setting or []),
        ]
        command += [f"--hosts={hosts}" for hosts in options.hosts]
        command += [f"--commit={options.commit}"] * bool(options.commit)
        subprocess.run(command + [f"--plot={options.plot}"] * bool(options.plot), check=True)


if __name__ == "__main__":
    main()
