"""The tools: ``python -m hvd_tf info``, ``report`` and ``strip``."""

import argparse
from pathlib import Path


def _info(_: argparse.Namespace) -> None:
    from hvd_tf import _info

    _info.show()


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
