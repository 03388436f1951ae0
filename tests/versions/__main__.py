"""Checks the named releases, or else all that have not yet passed on this code."""

import argparse
import hashlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from harness import shared_memory
from harness.launch import ROOT, TESTS

from versions import environments, table
from versions.cases import FAILED
from versions.check import check
from versions.releases import RELEASES

RESULTS = ROOT / "build" / "versions"


def code_digest():
    digest = hashlib.sha256()
    for folder in (ROOT / "hvd_tf", TESTS / "versions"):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cc", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def kept_results(code):
    """Those of this code, in the table's order."""
    paths = {name: RESULTS / f"{name}.json" for name in RELEASES}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    return {name: result for name, result in results.items() if result["code"] == code}


def has_passed(result):
    return FAILED not in result["verdicts"].values()


def run(name, preparation, code):
    def report(case, verdict, details=None):
        print(f"{name}: {case} {verdict}", file=sys.stderr, flush=True)
        if details:
            print(details, file=sys.stderr, flush=True)

    start = time.monotonic()
    versions, verdicts = check(RELEASES[name], preparation, report)
    print(f"{name}: took {time.monotonic() - start:.0f} s", file=sys.stderr)
    result = {"code": code, "versions": versions, "verdicts": verdicts}
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=2))
    return result


def run_all(names, code):
    """Returns those that failed. The next releases install and compile while one runs."""
    with ThreadPoolExecutor(1) as pool:
        futures = {name: pool.submit(environments.prepare, RELEASES[name]) for name in names}
        # The pool's thread exists by now, and so keeps its files out of the jobs' /dev/shm.
        shared_memory.isolate()
        try:
            return [name for name in futures if not has_passed(run(name, futures[name], code))]
        finally:
            for future in futures.values():
                future.cancel()


def main():
    parser = argparse.ArgumentParser("scripts/test versions", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="release", help=" ".join(RELEASES))
    names = parser.parse_args().names
    unknown = [name for name in names if name not in RELEASES]
    if unknown:
        parser.error(f"unknown: {' '.join(unknown)}. The releases are {' '.join(RELEASES)}")
    code = code_digest()
    passed = [name for name, result in kept_results(code).items() if has_passed(result)]
    chosen = names or [name for name in RELEASES if name not in passed]
    failed = run_all(chosen, code)
    print(table.markdown(kept_results(code)), flush=True)
    if failed:
        sys.exit(f"FAILED: {' '.join(failed)}")
    print(f"{len(names or RELEASES)} releases passed.", file=sys.stderr)


main()
