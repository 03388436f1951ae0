"""``hvd_tf.run``: a Python function on every rank, with no shared disk."""

import base64
import collections
import io
import pickle
import shlex
import sys
import warnings
from typing import Any, Callable, Dict, List, Optional, Sequence

import cloudpickle

from hvd_tf._elastic.policy import Policy
from hvd_tf._launcher import plan, worker
from hvd_tf._launcher.elastic import function as elastic
from hvd_tf._launcher.elastic.launch import ElasticLaunch
from hvd_tf._launcher.elastic.script import choose_discovery
from hvd_tf._launcher.launch import launch


class RankTraceback(Exception):
    """Where an exception was raised, as the cause of its copy in the caller."""


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Optional[Dict[str, Any]] = None,
    num_proc: int = 1,
    min_num_proc: Optional[int] = None,
    max_num_proc: Optional[int] = None,
    slots: Optional[int] = None,
    reset_limit: Optional[int] = None,
    cooldown_range: Any = None,
    hosts: Optional[str] = None,
    hostfile: Optional[str] = None,
    host_discovery_script: Optional[str] = None,
    start_timeout: Optional[float] = None,
    ssh_port: Optional[int] = None,
    ssh_identity_file: Optional[str] = None,
    disable_cache: Optional[bool] = None,
    output_filename: Optional[str] = None,
    verbose: Any = None,
    use_gloo: Optional[bool] = None,
    use_mpi: Optional[bool] = None,
    mpi_args: Optional[str] = None,
    network_interface: Optional[str] = None,
    network_interfaces: Optional[Sequence[str]] = None,
    executable: Optional[str] = None,
    np: Optional[int] = None,
    min_np: Optional[int] = None,
    max_np: Optional[int] = None,
) -> List[Any]:
    """Calls ``func(*args, **kwargs)`` in new processes, and returns the results by rank.

    Args:
        func: Runs on every rank, and calls ``init`` itself. It and its result must be picklable.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks.
        hosts: As in "node1:2,node2:2". By default, the scheduler's allocation or this machine.
        hostfile: A file of hosts, in place of ``hosts``.
        start_timeout: The seconds in which each host must answer; 30 by default.
        ssh_port: For the other hosts.
        ssh_identity_file: For the other hosts.
        output_filename: A folder that also gets each rank's output.
        verbose: Prints the mpirun command.
        mpi_args: More arguments for mpirun, in one string.
        network_interfaces: The interfaces for MPI and NCCL.
        executable: The Python to run; by default, this one.
        np, network_interface: Deprecated forms of ``num_proc`` and ``network_interfaces``.
        min_num_proc, min_np, host_discovery_script: These ask for elastic training, in which a
            function that raises counts as a lost worker. See docs/elastic.md.
        max_num_proc, max_np, slots, reset_limit, cooldown_range: As hvdrun's elastic flags.
        disable_cache, use_gloo, use_mpi: Accepted for Horovod's sake, and ignored.

    Raises:
        Exception: Whatever the function raised, with the rank's traceback as its cause.
        ValueError: The hosts are malformed or too few, or arguments conflict.
        RuntimeError: A host cannot be reached, a rank ended without returning, or an elastic job
            has failed.

    Example:
        >>> accuracies = hvd.run(train, args=(0.1,), num_proc=4)
    """
    if use_gloo and use_mpi:
        raise ValueError("Give use_gloo or use_mpi, not both.")
    for name, value in dict(np=np, max_np=max_np, network_interface=network_interface).items():
        if value is not None:
            warnings.warn(f"{name} is deprecated.", DeprecationWarning, stacklevel=2)
    size, least = num_proc if np is None else np, min_num_proc or min_np
    is_elastic = bool(least or host_discovery_script)
    job_plan = plan.Plan(
        {} if is_elastic else plan.place(size, hosts, hostfile),
        ssh_port,
        ssh_identity_file,
        plan.interface_names(
            [network_interface] if network_interface else network_interfaces or []
        ),
        shlex.split(mpi_args or ""),
        start_timeout,
        output_filename,
        verbose=bool(verbose),
    )
    python = executable or sys.executable
    paths = sys.path if python == sys.executable else sys.path[:1]
    task = pickle.dumps([paths, cloudpickle.dumps((func, args, kwargs or {}))], 4)
    if is_elastic:
        policy = Policy(
            size,
            least,
            max_num_proc or max_np,
            reset_limit=reset_limit,
            cooldown_range=cooldown_range,
        )
        discovery = choose_discovery(host_discovery_script, slots, size, hosts, hostfile)
        tasks, program = elastic.TaskChannel(task), [python, "-m", elastic.__name__]
        ElasticLaunch(job_plan, policy, discovery, program, tasks.receive, python).run()
        return tasks.results()
    channel = _TaskChannel(task)
    status = launch(job_plan, [python, "-m", worker.__name__], channel.receive, python)
    return channel.results(job_plan.size, status)


class _TaskChannel:
    """Feeds the task to rank 0, and collects the results that ``worker.py`` writes."""

    def __init__(self, task: bytes) -> None:
        self._task = io.BytesIO(len(task).to_bytes(8, "big") + task)
        self._parts: Dict[int, List[bytes]] = collections.defaultdict(list)
        self._returned: Dict[int, bytes] = {}
        self._failure: Any = None

    def receive(self, rank: int, kind: bytes, body: bytes) -> Optional[bytes]:
        if kind == b"more":
            return self._task.read(worker.PIECE_BYTES)
        if kind == b"part":
            self._parts[rank].append(base64.b64decode(body))
        elif kind == b"returned":
            self._returned[rank] = b"".join(self._parts.pop(rank))
        elif self._failure is None:
            self._failure = rank, b"".join(self._parts.pop(rank)) if kind == b"raised" else None
        return None

    def results(self, size: int, status: int) -> List[Any]:
        rank, raised = self._failure or (None, None)
        if raised:
            trace, pickled = pickle.loads(raised)
            try:
                error = pickle.loads(pickled)
            except Exception:  # as with a class whose constructor takes other arguments
                error = RuntimeError(trace.strip().rpartition("\n")[2])
            raise error from RankTraceback(f"on rank {rank}:\n{trace}")
        if status or len(self._returned) < size:
            who = "The job" if rank is None else f"Rank {rank}"
            raise RuntimeError(f"{who} ended with status {status} before all ranks had returned.")
        return [pickle.loads(self._returned[rank]) for rank in range(size)]
