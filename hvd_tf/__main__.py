"""The tools: ``python -m hvd_tf info``, ``bench``, ``report`` and ``strip``."""

import argparse
import re
from pathlib import Path


def _info(_: argparse.Namespace) -> None:
    from hvd_tf import _info

    _info.show()


def _bench(arguments: argparse.Namespace) -> None:
    from hvd_tf import _bench

    for name in arguments.collectives:
        if name not in _bench.COLLECTIVES:
            raise ValueError(f"{name!r} is not one of {', '.join(_bench.COLLECTIVES)}.")
    if arguments.min_bytes > arguments.max_bytes:
        raise ValueError(
            f"--min-bytes {arguments.min_bytes} is above --max-bytes {arguments.max_bytes}."
        )
    _bench.show(arguments.collectives or ["allreduce"], arguments.min_bytes, arguments.max_bytes)


def _size(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d*)([KMG]?)(?:I?B)?", text.upper())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512, 8K, 64M or 1G")
    return int(found[1]) * 1024 ** ["", "K", "M", "G"].index(found[2])


def _report(arguments: argparse.Namespace) -> None:
    from hvd_tf._report import analysis, page, text, trace

    found = analysis.analyse(trace.read(arguments.trace))
    print(text.render(found))
    if arguments.html is not None:
        path = Path(arguments.html or f"{arguments.trace}.html")
        if path.exists() and path.samefile(arguments.trace):
            raise ValueError(f"--html {path} would overwrite the timeline.")
        path.write_text(page.render(found, arguments.trace.name), "utf-8", "replace")
        print(f"\nWrote {path}")


def _strip(arguments: argparse.Namespace) -> None:
    from hvd_tf._tensorflow.export import saved_files

    count = saved_files.strip(arguments.source, arguments.target)
    print(f"Wrote {arguments.target}, with {count} of hvd_tf's ops replaced.")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hvd_tf")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="what was found and will be used; also under mpirun")
    info.set_defaults(run=_info)
    bench = commands.add_parser("bench", help="time the collectives; run it under hvdrun or mpirun")
    bench.add_argument("collectives", nargs="*", type=str.lower, help="default: allreduce")
    bench.add_argument("-b", "--min-bytes", type=_size, default="4", help="default: 4")
    bench.add_argument("-e", "--max-bytes", type=_size, default="64M", help="default: 64M")
    bench.set_defaults(run=_bench)
    report = commands.add_parser("report", help="where a timeline's time went")
    report.add_argument("trace", type=Path, metavar="TRACE")
    report.add_argument(
        "--html", nargs="?", const="", metavar="PAGE", help="write a page; default: TRACE.html"
    )
    report.set_defaults(run=_report)
    strip = commands.add_parser("strip", help="make a saved graph load without hvd_tf")
    strip.add_argument("source", type=Path, metavar="IN", help="a .meta, GraphDef or SavedModel")
    strip.add_argument("target", type=Path, metavar="OUT")
    strip.set_defaults(run=_strip)
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except (OSError, ValueError) as error:
        parser.exit(1, f"hvd_tf {arguments.command}: {error}\n")


if __name__ == "__main__":
    _main()
