"""A pytest plugin that records durations as it goes, so that a run that is killed leaves them."""

from pathlib import Path


class DurationsFile:
    """Each line has the seconds, the outcome, the phase and the test's id."""

    def __init__(self, path):
        self._path = Path(path).resolve()
        self._path.write_text("")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed or report.duration >= 0.1:
            with self._path.open("a") as file:
                print(
                    f"{report.duration:.2f}", report.outcome, report.when, report.nodeid, file=file
                )
