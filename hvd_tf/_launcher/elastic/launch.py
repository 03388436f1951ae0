"""Starts one elastic job."""

import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, List, Optional, Sequence, Set

from hvd_tf._core import open_files, settings
from hvd_tf._core.bootstrap import driver_link
from hvd_tf._core.bootstrap.driver_link import Message
from hvd_tf._core.restarts import handover
from hvd_tf._elastic.driver import Driver
from hvd_tf._elastic.policy import Policy
from hvd_tf._elastic.worker import Worker
from hvd_tf._launcher import compat, hosts, output
from hvd_tf._launcher.agent import Agent, quote
from hvd_tf._launcher.elastic import supervisor
from hvd_tf._launcher.elastic.process import SupervisedProcess
from hvd_tf._launcher.elastic.restarts import RestartDriver
from hvd_tf._launcher.plan import Plan

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (signal.SIGUSR1, signal.SIGUSR2)
# A worker outlives the launcher's silence for this many times its own limit.
_PATIENCE = 10


class ElasticLaunch:
    """``plan`` says how to reach hosts, and ``discovery`` which they are."""

    def __init__(
        self,
        plan: Plan,
        policy: Policy,
        discovery: Any,
        program: Sequence[str],
        listener: Optional[Callable[[Worker, Message], None]] = None,
        python: str = sys.executable,
    ) -> None:
        self._plan, self._policy, self._program = plan, policy, list(program)
        self._listener, self._python = listener, python
        self._printer = output.Printer(plan)
        self._is_elastic = policy.max_restarts is None
        self._numbers: Set[int] = set()
        kind = Driver if self._is_elastic else RestartDriver
        self._driver = kind(policy, discovery, self._start, output.announce, self._on_message)
        self._signals: List[signal.Signals] = []
        self._stopped_by: Optional[signal.Signals] = None
        self._deadline = math.inf

    def take_over_signals(self) -> None:
        for number in (*_STOPPING, *_FORWARDED):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda n, _: self._signals.append(signal.Signals(n)))

    def run(self) -> int:
        """Returns 128 plus the signal that stopped the job, or 0. A failure is raised."""
        settings.stop_seconds()  # refuses a bad value before anything has started
        with tempfile.TemporaryDirectory(prefix="hvdrun-") as self._folder:
            try:
                self._driver.run(self._follow_signals)
            except RuntimeError:
                if not self._stopped_by:
                    raise
            finally:
                self._printer.close()
        return 128 + self._stopped_by if self._stopped_by else 0

    def _start(self, worker: Worker) -> SupervisedProcess:
        command = [self._python, "-I", "-S", supervisor.__file__]
        env = compat.environment(self._plan)
        if not hosts.is_local(worker.host):
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            agent = Agent(self._plan.on({worker.host: 1}), folder)
            command = [str(agent.path), worker.host, quote(["exec", *command])]
            env = {name: env[name] for name in compat.forwarded_names(env, agent)}
        env.update(
            HOROVOD_HOSTNAME=hosts.without_user(worker.host),
            HOROVOD_LOCAL_RANK=str(worker.slot),
        )
        if self._is_elastic:
            env.update(HOROVOD_ELASTIC="1")
        else:
            env.update(HOROVOD_RANK=str(worker.rank), HOROVOD_SIZE=str(self._policy.start_size))
        if worker.number not in self._numbers:  # a restarted worker adds to its rank's files
            self._numbers.add(worker.number)
            self._printer.add_rank(worker.number)
        open_files.allow(2 * len(self._driver.workers))
        if self._plan.verbose:
            output.announce(f"starting {worker}: {quote(command)}")
        task = dict(
            program=self._program,
            env=env,
            folder=os.getcwd(),
            variable=driver_link.VARIABLE,
            file_variable=None if self._is_elastic else handover.VARIABLE,
            heartbeat=driver_link.HEARTBEAT_SECONDS,
            silence=_PATIENCE * self._policy.silence,
        )
        return SupervisedProcess(worker, command, task)

    def _on_message(self, worker: Worker, message: Message) -> None:
        if message["kind"] == "output":
            for line in message["data"].splitlines(keepends=True):
                self._printer.show(message["stream"], worker.number, line)
        elif self._listener:
            self._listener(worker, message)

    def _follow_signals(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number in _STOPPING and self._stopped_by:
                if number == signal.SIGINT:  # a second Ctrl-C; schedulers may repeat their SIGTERM
                    self._deadline = 0
                continue
            if number in _STOPPING:
                self._stopped_by, self._driver.is_finishing = number, True
                self._deadline = time.monotonic() + settings.stop_seconds()
                output.announce(f"stopping on {number.name}.")
            for worker in self._driver.workers:
                worker.process.signal("SIGTERM" if number == signal.SIGHUP else number.name)
        for worker in self._driver.workers if time.monotonic() > self._deadline else []:
            self._driver.drop(worker)
