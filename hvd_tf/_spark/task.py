"""One Spark task. It does for its rank what mpirun would: starts it, and answers its MPI.

The rank is a new process, since Spark reuses its Python workers, and MPI starts only once in each.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from tempfile import TemporaryFile
from typing import IO, Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

from hvd_tf._core.bootstrap import compat, pmi
from hvd_tf._core.bootstrap.store import Store
from hvd_tf._spark import rank as rank_program
from hvd_tf._spark import relay

_PR_SET_PDEATHSIG = 1
_LONGEST_LINE = 1 << 20
# A rank's output ends with it, unless a process that it has left behind holds the pipe.
_OUTPUT_SECONDS = 5


class Work(NamedTuple):
    call: bytes  # the function and its arguments, pickled
    variables: Dict[str, str]
    python: Optional[str]
    invitation: relay.Invitation


class Place(NamedTuple):
    host: str
    gpus: List[str]  # those that Spark has given the task


class _BarrierStore(Store):
    def __init__(self, context: Any) -> None:
        self._context = context

    def exchange(self, entries: Dict[str, str]) -> Dict[str, str]:
        texts = self._context.allGather(json.dumps(entries))
        return {key: value for text in texts for key, value in json.loads(text).items()}


def run(work: Work, _: Any) -> Iterator[Tuple[int, bytes]]:
    """Gives the rank, and its pickled result."""
    from pyspark import BarrierTaskContext

    context = BarrierTaskContext.get()
    with contextlib.closing(relay.Reporter(work.invitation)) as reporter:
        gpus = context.resources().get("gpu")
        mine = Place(socket.gethostname(), list(gpus.addresses) if gpus else [])
        by_task = [Place(*json.loads(text)) for text in context.allGather(json.dumps(mine))]
        order = rank_order(by_task)
        rank, places = order.index(context.partitionId()), [by_task[task] for task in order]
        server = pmi.Server(_BarrierStore(context), rank, [place.host for place in places])
        threading.Thread(
            target=server.serve, args=[reporter.starts_mpi], name="hvd_tf PMI", daemon=True
        ).start()
        env = dict(os.environ)
        compat.forget_outer_launcher(env)
        env.update(rank_variables(rank, places), PYTHONUNBUFFERED="1", **server.variables)
        if work.python is None:  # Spark has added the job's files to this Python's path
            env["PYTHONPATH"] = os.pathsep.join(sys.path)
        env.update(work.variables)
        result = _run_rank(work, rank, env, server.descriptor, reporter)
        if not server.is_in_use:
            text = f"Rank {rank} on {mine.host} has returned without hvd.init(), where others wait."
            reporter.stays_out(relay.Failure(text, 0))
    yield rank, result


def rank_order(by_task: List[Place]) -> List[int]:
    """The tasks, host by host. The host of task 0 comes first."""
    by_host: Dict[str, List[int]] = {}
    for task, place in enumerate(by_task):
        by_host.setdefault(place.host, []).append(task)
    return [task for tasks in by_host.values() for task in tasks]


def rank_variables(rank: int, places: List[Place]) -> Dict[str, str]:
    host, own = places[rank]
    here = [each for each, place in enumerate(places) if place.host == host]
    variables = dict(
        HOROVOD_RANK=str(rank),
        HOROVOD_SIZE=str(len(places)),
        HOROVOD_LOCAL_RANK=str(here.index(rank)),
        HOROVOD_LOCAL_SIZE=str(len(here)),
        HOROVOD_HOSTNAME=host,
    )
    if own:
        # Scripts choose their GPU by local rank, so each task's first one comes at that place.
        # CUDA refuses a list with repeats, which tasks that share a GPU would give.
        firsts = [gpu for each in here for gpu in places[each].gpus[:1]]
        is_one_each = len(set(firsts)) == len(here)
        visible = dict.fromkeys(firsts + own) if is_one_each else own
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    return variables


def _run_rank(
    work: Work, rank: int, env: Dict[str, str], descriptor: int, reporter: relay.Reporter
) -> bytes:
    prctl = ctypes.CDLL(None).prctl
    # Spark ends a task by killing its Python, so files with names would be left behind.
    with TemporaryFile() as call, TemporaryFile() as result, TemporaryFile() as error:
        call.write(work.call)
        call.seek(0)
        files = [file.fileno() for file in (call, result, error)]
        try:
            process: Any = subprocess.Popen(
                [work.python or sys.executable, "-m", rank_program.__name__, *map(str, files)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[descriptor, *files],
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        finally:
            os.close(descriptor)
        status = _follow(process, rank, reporter)
        pickled = _contents(result) if status == 0 else b""
        if pickled:
            return pickled
        failure = _describe(f"Rank {rank} on {socket.gethostname()}", status, _contents(error))
    reporter.fail(failure)
    raise RuntimeError(failure.text)


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _follow(process: Any, rank: int, reporter: relay.Reporter) -> int:
    def relay_lines(stream: str, pipe: IO[bytes]) -> None:
        with pipe:
            for line in iter(lambda: pipe.readline(_LONGEST_LINE), b""):
                reporter.show(rank, stream, line.rstrip(b"\n").decode(errors="backslashreplace"))

    def end_with_the_driver() -> None:
        reporter.wait_until_closed()
        process.kill()

    threading.Thread(target=end_with_the_driver, daemon=True).start()
    pipes = dict(stdout=process.stdout, stderr=process.stderr).items()
    relays = [threading.Thread(target=relay_lines, args=pipe, daemon=True) for pipe in pipes]
    for thread in relays:
        thread.start()
    status = process.wait()
    for thread in relays:
        thread.join(_OUTPUT_SECONDS)
    return status


def _describe(who: str, status: int, error: bytes) -> relay.Failure:
    if error:
        trace, follows_a_peer = json.loads(error)
        return relay.Failure(f"{who} has failed:\n{trace}", 2 if follows_a_peer else 0)
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return relay.Failure(f"{who} {how}.", 1)
