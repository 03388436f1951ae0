"""Starts all contenders once, keeps all but one stopped, and has them take turns of a few steps.

A shared machine's speed drifts within seconds, so only times from one round can be compared.
``cases.take_turns`` is the contenders' side.
"""

import contextlib
import json
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import psutil
from cases import CHAIN, SOCKET_VARIABLE
from harness.hosts import NAMES, Link
from harness.launch import ROOT, TESTS, Hvdrun, Launch, ranks_per_host
from series import Series
from series import geometric_mean as geometric_mean
from series import print_table as print_table

FOLDER = Path(__file__).parent
SEARCH_PATH = f"{ROOT}:{TESTS}:{FOLDER}"
TIMEOUT = 1800
Figures = Dict[str, float]


class Contender(NamedTuple):
    program: str
    arguments: Sequence[str]
    layout: Any = 2  # as in the tests; None to start without mpirun
    env: Dict[str, str] = {}
    link: Optional[Link] = None
    is_elastic: bool = False
    restarts: int = 0  # for --max-restarts


def _job_of(contender: Contender, address: str) -> Launch:
    arguments = [FOLDER / contender.program, *contender.arguments]
    env = {"PYTHONPATH": SEARCH_PATH, SOCKET_VARIABLE: address, **contender.env}
    if contender.layout is None:
        return Hvdrun(1, arguments, env, command=[sys.executable])
    if contender.is_elastic or contender.restarts:
        counts = ranks_per_host(contender.layout)
        hosts = ",".join(map("{}:{}".format, NAMES if counts[1:] else ["localhost"], counts))
        kind = ["--max-restarts", contender.restarts] if contender.restarts else []
        # A stopped worker sends no heartbeats, and a stopped launcher none to its workers.
        flags = [*(kind or ["--min-np", sum(counts)]), "--gloo-timeout-seconds", TIMEOUT]
        flags += ["-np", sum(counts), "-H", hosts, sys.executable]
        return Hvdrun(contender.layout, [*flags, *arguments], env, link=contender.link)
    return Launch(contender.layout, arguments, env, link=contender.link)


class _Entrant:
    """A contender's job. It connects once for each case, and runs only inside these methods."""

    def __init__(self, contender: Contender, stack: contextlib.ExitStack) -> None:
        self._contender = contender
        self.figures: Dict[str, Any] = {}
        self.case: Optional[str] = None  # the one that it is ready for
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        self._server = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._server.bind(address)
        self._server.listen()
        self._server.settimeout(0.1)
        self._job = stack.enter_context(_job_of(contender, address))
        self._processes: List[psutil.Process] = []
        stack.callback(self._signal, signal.SIGCONT)
        self._wait_for_case()

    def take_turn(self) -> float:
        self._signal(signal.SIGCONT)
        print("turn", file=self._stream, flush=True)
        milliseconds = self._stream.readline()
        if not milliseconds:
            self._fail()
        self._signal(signal.SIGSTOP)
        return float(milliseconds)

    def go_on(self) -> None:
        self._signal(signal.SIGCONT)
        self._stream.close()
        self._wait_for_case()

    def _wait_for_case(self) -> None:
        deadline = time.monotonic() + TIMEOUT
        while self._job.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(socket.timeout), self._server.accept()[0] as connection:
                connection.settimeout(TIMEOUT)
                self._stream = connection.makefile("rw")
                self.case, self._processes = self._stream.readline().strip(), self._job._processes()
                return self._signal(signal.SIGSTOP)
        if self._job.process.poll() != 0:
            self._fail()
        self.case, self._processes = None, []
        for published in re.findall(r"figures: (\{.*\})", self._job.output):
            self.figures.update(json.loads(published))

    def _signal(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _fail(self) -> None:
        sys.exit(f"{self._contender} failed:\n{self._job.output[-6000:]}")


def hold(contenders: Dict[str, Contender], rounds: int) -> Dict[str, Figures]:
    """The contenders list their cases in one order, and the first has all that the others have."""
    with contextlib.ExitStack() as stack:
        entrants = {name: _Entrant(each, stack) for name, each in contenders.items()}
        while True:
            case = next((each.case for each in entrants.values() if each.case), None)
            if case is None:
                return {name: each.figures for name, each in entrants.items()}
            times: Dict[str, List[float]] = {k: [] for k, x in entrants.items() if x.case == case}
            for number in range(rounds):
                for name in list(times)[:: -1 if number % 2 else 1]:
                    times[name].append(entrants[name].take_turn())
            for name, own in times.items():
                entrants[name].figures[case] = Series(own)
                entrants[name].go_on()
            print(f"{case}:", *(f"{Series(x):.3g}" for x in times.values()), file=sys.stderr)


def mean_row(rows: Sequence[Sequence[Any]]) -> List[Any]:
    """For rows that end in two ratios. The chain's are so large that they would inflate it."""
    rows = [row for row in rows if row[0] != CHAIN]
    means = [geometric_mean(row[column] for row in rows) for column in (-2, -1)]
    return ["Geometric mean, without the chain", *[""] * (len(rows[0]) - 3), *means]
