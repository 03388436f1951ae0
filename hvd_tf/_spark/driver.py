"""``hvd_tf.spark.run``, on Spark's driver."""

import functools
import os
import pickle
import sys
import time
import uuid
from concurrent.futures import Future, wait
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, TextIO

import cloudpickle

from hvd_tf._core.bootstrap import interfaces
from hvd_tf._spark import relay, task

_TIMEOUT_VARIABLE = "HOROVOD_SPARK_START_TIMEOUT"
_START_SECONDS = 600


def run(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Optional[Dict[str, Any]] = None,
    num_proc: Optional[int] = None,
    start_timeout: Optional[float] = None,
    use_mpi: Optional[bool] = None,
    use_gloo: Optional[bool] = None,
    extra_mpi_args: Optional[str] = None,
    env: Optional[Dict[str, Any]] = None,
    stdout: Optional[TextIO] = None,
    stderr: Optional[TextIO] = None,
    verbose: int = 1,
    nics: Optional[Iterable[str]] = None,
    prefix_output_with_timestamp: bool = False,
    executable: Optional[str] = None,
) -> List[Any]:
    """Calls ``fn(*args, **kwargs)`` in a new process in each Spark task. Returns results by rank.

    Args:
        fn: Runs on every rank, and calls ``init`` itself. It and its result must be picklable.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks; by default, the context's ``defaultParallelism``.
        start_timeout: The seconds in which all tasks must start. By default,
            ``HOROVOD_SPARK_START_TIMEOUT`` or 600.
        env: More variables for the ranks.
        stdout, stderr: Where the ranks' output is shown; by default, the driver's own streams.
        verbose: With 2 or more, says how many ranks it starts.
        nics: The interfaces for MPI and NCCL.
        prefix_output_with_timestamp: Adds the time to each line of output.
        executable: The ranks' Python; by default, the executors'.
        use_mpi, use_gloo, extra_mpi_args: Accepted for Horovod's sake, and ignored.

    Raises:
        ValueError: The number of ranks or the timeout is invalid.
        TimeoutError: Spark has not started all the tasks in time.
        RuntimeError: There is no active ``SparkContext``, or a rank has failed. The message then
            holds its traceback.

    Example:
        >>> accuracies = hvd_tf.spark.run(train, args=(0.1,), num_proc=4)
    """
    context = _active_context()
    size = context.defaultParallelism if num_proc is None else num_proc
    if size < 1:
        raise ValueError(f"num_proc must be at least 1, not {size}.")
    seconds = _start_seconds(start_timeout)
    names = [nics] if isinstance(nics, str) else sorted(nics or [])
    variables = {name: str(value) for name, value in (env or {}).items()}
    streams = dict(stdout=stdout or sys.stdout, stderr=stderr or sys.stderr)
    if verbose > 1:
        print(f"hvd_tf: starting {size} ranks on Spark.", file=streams["stderr"])

    def show(rank: int, stream: str, text: str) -> None:
        stamp = time.asctime() if prefix_output_with_timestamp else ""
        print(f"{stamp}[{rank}]<{stream}>:{text}", file=streams[stream], flush=True)

    host = context.getConf().get("spark.driver.host")
    bound = context.getConf().get("spark.driver.bindAddress", host)
    with relay.Listener(host, bound, size, show) as listener:
        call = cloudpickle.dumps((fn, args, kwargs or {}))
        variables = {**interfaces.variables(names), **variables}
        work = task.Work(call, variables, executable, listener.invitation)
        results = _run_stage(context, size, work, listener, seconds)
    return [pickle.loads(result) for _, result in sorted(results)]


def _active_context() -> Any:
    try:
        from pyspark import SparkContext
    except ImportError as error:
        raise ImportError(f"hvd_tf.spark needs Spark: `pip install pyspark`. {error}") from error
    # The public way to get it would start one.
    if SparkContext._active_spark_context is None:
        raise RuntimeError("There is no active SparkContext. Start a SparkSession first.")
    return SparkContext._active_spark_context


def _start_seconds(given: Optional[float]) -> float:
    value = os.environ.get(_TIMEOUT_VARIABLE) or _START_SECONDS if given is None else given
    try:
        seconds = float(value)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        name = _TIMEOUT_VARIABLE if given is None else "start_timeout"
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}.")
    return seconds


def _run_stage(
    context: Any, size: int, work: task.Work, listener: relay.Listener, seconds: float
) -> List[Any]:
    from pyspark import InheritableThread

    group = f"hvd_tf-{uuid.uuid4().hex}"
    stage: Future = Future()

    def collect() -> None:
        try:
            context.setJobGroup(group, "hvd_tf.spark.run", interruptOnCancel=True)
            tasks = context.parallelize(range(size), size).barrier()
            stage.set_result(tasks.mapPartitions(functools.partial(task.run, work)).collect())
        except Exception as error:
            stage.set_exception(error)

    InheritableThread(collect, daemon=True).start()
    try:
        if not wait([stage], min(seconds, 1e9)).done and listener.connected < size:
            raise TimeoutError(
                f"Spark has started {listener.connected} of {size} tasks in {seconds:g} s. They "
                "must all run at once, so the cluster needs that many free task slots. Lower "
                "num_proc, or raise start_timeout."
            )
        error = stage.exception()
    finally:
        if not stage.done():
            context.cancelJobGroup(group)
    listener.drain()
    if error and listener.failures:
        raise RuntimeError(min(listener.failures, key=lambda failure: failure.doubt).text) from None
    return stage.result()
