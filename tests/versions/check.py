"""Runs the cases of one release in one job of two ranks."""

import tempfile
from pathlib import Path

import pytest
from harness.ranks import Ranks

from versions import cases

_ERRORS = (Exception, pytest.fail.Exception)


def _run(job, name):
    """Returns the verdict, and the details of a failure."""
    with tempfile.TemporaryDirectory() as folder:
        job.call(cases.run, {"name": name, "tmp_path": folder})
        found = {path.read_text() for path in Path(folder).glob("*.verdict")}
    if found in ({cases.PASSED}, {cases.REFUSED}, {cases.ABSENT}):
        return found.pop(), None
    return cases.FAILED, "\n".join(found)


def _start(release, python):
    variables = {"VERSIONS_KERAS": release.keras or "", "TF_USE_LEGACY_KERAS": "0"}
    variables.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    # Two ranks share the cores.
    variables.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1")
    return Ranks(2, variables, python=[python])


def check(release, preparation, report):
    """Returns the versions that ran, and each case's verdict. ``report`` hears of each at once.

    ``preparation`` is the future of ``environments.prepare``.
    """
    versions, verdicts = {}, dict.fromkeys(cases.of_release(release), cases.FAILED)
    job = None
    try:
        python, versions = preparation.result()
        for name in list(verdicts):
            job = job or _start(release, python)
            try:
                verdicts[name], details = _run(job, name)
                report(name, verdicts[name], details)
            except _ERRORS as error:  # the next case gets a new job
                report(name, cases.FAILED, str(error))
                job.close(cleanly=False)
                job = None
        if job:
            ending, job = job, None
            ending.close(cleanly=True)
    except _ERRORS as error:  # nothing counts if the job cannot start, or does not end well
        report("the install or the job", cases.FAILED, str(error))
        verdicts = dict.fromkeys(verdicts, cases.FAILED)
    finally:
        if job:
            job.close(cleanly=False)
    return versions, verdicts
