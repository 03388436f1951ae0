"""One collective in flight, and the integer handles by which scripts refer to one."""

import contextlib
import functools
import itertools
import os
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional, Sequence

import torch

from hvd_tf._core.binding import call_site, calls, library
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.process_sets import id_of
from hvd_tf._torch import compat
from hvd_tf._torch.ops import memory

_NOT_THE_USERS = (call_site.OUR_FOLDER, os.path.dirname(torch.__file__) + os.sep)
# Keys have a prefix, since one name may be in flight for different kinds of collective.
_PREFIXES = {
    library.BROADCAST: "broadcast of ",
    library.ALLGATHER: "allgather of ",
    library.ALLTOALL: "alltoall of ",
    library.REDUCESCATTER: "reducescatter of ",
}
_NOTHING = contextlib.nullcontext()

_by_handle: Dict[int, "Operation"] = {}
_handles = itertools.count(1)


@functools.lru_cache(maxsize=None)
def _code(dtype: torch.dtype) -> int:
    name = str(dtype).rpartition(".")[2]
    problem = library.dtype_problem(name)
    if problem:
        raise ValueError(problem)
    return calls.dtype_code(name)


def _context(is_inference: bool, stream: Any) -> ContextManager[None]:
    """Lets another thread make and fill outputs as the caller's thread would."""
    if stream is None and is_inference == torch.is_inference_mode_enabled():
        return _NOTHING  # switching costs as much as a small collective
    return _switched(is_inference, stream)


@contextlib.contextmanager
def _switched(is_inference: bool, stream: Any) -> Iterator[None]:
    with torch.inference_mode(is_inference), on_stream(stream):
        yield


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Makes the stream and its GPU current. None stands for the CPU."""
    if stream is None:
        yield
        return
    # Alone, torch.cuda.stream returns to a new thread's GPU 0 in a way that makes a context there.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class Operation:
    """Starts at once. ``fields`` are those of ``library.Request``.

    ``output_rows`` gives an output's rows from its input's, where the peers have no say in that.

    On a GPU, the host waits only until the work is queued. A stream that needs the outputs then
    waits for the rest.
    """

    stream: Any = None  # for CUDA tensors, the caller's
    _finished: Any = None  # and an event that follows the engine's work

    def __init__(
        self,
        kind: int,
        tensors: Sequence[torch.Tensor],
        name: Optional[str],
        process_set: Any,
        in_place: bool = False,
        labels: Sequence[str] = (),
        output_rows: Optional[Callable[[int], int]] = None,
        **fields: Any,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}.")
        self.name, self._given, self._in_place = name, tensors, in_place
        self._finish: Optional[Callable[[Any], Any]] = None
        inputs = [memory.usable(tensor) for tensor in tensors]
        outputs: List[Any] = [None] * len(inputs)
        first_rows = [0] * len(inputs)
        if in_place or kind in (library.ALLREDUCE, library.BROADCAST):
            outputs = inputs if in_place else [memory.empty(x.shape, x) for x in inputs]
        elif output_rows:
            outputs = [memory.empty((output_rows(len(x)), *x.shape[1:]), x) for x in inputs]
        self._inputs, self._outputs, self.first_rows = inputs, outputs, first_rows

        stream = None
        if any(x.is_cuda for x in inputs):
            if not all(x.is_cuda for x in inputs):
                raise HorovodInternalError(
                    f"The group {name!r} is partly on the CPU and partly not."
                )
            self.stream = stream = torch.cuda.current_stream(inputs[0].device)
            # Recording creates the event, and makes CUDA's context current on this thread.
            self._finished = finished = stream.record_event()
            fields.update(on_gpu=True, stream=stream.cuda_stream)
            fields.update(finished=finished.cuda_event, is_off_device=finished.query)
        if labels:
            encoded = [label.encode() for label in labels]
            fields.update(
                labels=(library.c_char_p * len(labels))(*encoded), label_count=len(labels)
            )
        self.context = context = functools.partial(_context, torch.is_inference_mode_enabled())

        def allocate(index: int, rows: int, first_row: int) -> int:
            like, first_rows[index] = inputs[index], first_row
            with context(stream):
                outputs[index] = memory.empty((rows, *like.shape[1:]), like)
            return outputs[index].data_ptr()

        buffers = [
            (_code(x.dtype), x.shape, x.nbytes, x.data_ptr(), None if y is None else y.data_ptr())
            for x, y in zip(inputs, outputs)
        ]
        key = _PREFIXES.get(kind, "") + name if name else ""
        where = call_site.here(_NOT_THE_USERS)
        with torch.cuda.device(stream.device) if stream else _NOTHING:
            self._call = calls.Call(
                kind,
                key,
                where,
                buffers,
                (inputs, outputs),
                allocate,
                process_set=id_of(process_set),
                **fields,
            )

    def then(self, finish: Callable[[Any], Any]) -> "Operation":
        """Makes ``result`` pass its value through this function."""
        earlier = self._finish
        self._finish = finish if earlier is None else lambda value: finish(earlier(value))
        return self

    def is_done(self) -> bool:
        """Whether it has failed, or has finished, on a GPU too."""
        return not self._call.uses_memory()

    def wait_on_host(self, seconds: Optional[float] = None) -> bool:
        """Returns whether it ended in time. If it failed, only ``result`` raises the error."""
        try:
            return self._call.wait(seconds)
        except (ValueError, HorovodInternalError):
            if self._call.is_done():
                return True
            raise  # from a signal handler

    def wait(self) -> None:
        """Afterwards, the current stream may use the tensors again."""
        self.wait_on_host()
        self._order_current_stream()

    def cancel(self) -> bool:
        """Withdraws it and returns True, unless every rank has started it: then it waits."""
        if not self._call.is_done():
            self._call.cancel()
        self.wait()
        return self._call.status() == library.CANCELLED

    def _order_current_stream(self) -> None:
        if self.stream is None or self._call.status() != library.OK:
            return
        current = torch.cuda.current_stream(self.stream.device)
        current.wait_event(self._finished)
        if current != self.stream:  # PyTorch would reuse their memory as if only that one ran
            keep_for(current, [*self._given, *self._inputs, *self._outputs])
        self._call.release_memory()

    @compat.eager
    def result(self) -> Any:
        """Waits, and returns the outputs. Call it once."""
        self._call.wait()
        self._order_current_stream()
        results = []
        for given, output in zip(self._given, self._outputs):
            if not self._in_place:
                results.append(output.to(given.device) if output.is_cuda else output)
                continue
            if output is not given:
                with torch.no_grad():
                    given.copy_(output)
            torch.autograd.graph.increment_version(given)
            results.append(given)
        return results if self._finish is None else self._finish(results)

    def handle(self) -> int:
        number = next(_handles)
        _by_handle[number] = self
        return number


def reduce_at_once(
    tensor: torch.Tensor, name: str, op: int, process_set: Any, seconds: float
) -> bool:
    """A blocking allreduce in place, of a tensor that ``memory.is_plain``, seen as one row.

    It pairs with an ``Operation`` on a peer, whose generality costs as much as a small call.
    Returns False if it was withdrawn, because some rank had not started it in time.
    """
    address = tensor.data_ptr()
    call = calls.Call(
        library.ALLREDUCE,
        name,
        call_site.here(_NOT_THE_USERS),
        [(_code(tensor.dtype), (tensor.numel(),), tensor.nbytes, address, address)],
        tensor,
        process_set=id_of(process_set),
        reduction=op,
        inline_progress=True,
    )
    try:
        if not call.wait(seconds):
            call.cancel()
            call.wait()
    except HorovodInternalError:
        if call.status() == library.CANCELLED:
            return False
        raise
    torch.autograd.graph.increment_version(tensor)
    return True


def keep_for(stream: Any, tensors: Sequence[torch.Tensor]) -> None:
    """Keeps the tensors' memory from being reused before the stream has finished with it."""
    for tensor in tensors:
        if tensor.device == stream.device:
            tensor.record_stream(stream)


def only(results: Sequence[Any]) -> Any:
    return results[0]


@compat.eager
def poll(handle: int) -> bool:
    """Returns whether the collective is over, so that ``synchronize`` has nothing to wait for.

    Args:
        handle: What an ``_async`` function returned.

    Raises:
        ValueError: The handle is unknown, or was synchronized already.

    Example:
        >>> handle = hvd.allreduce_async(loss)
        >>> while not hvd.poll(handle):
        ...     prefetch()
    """
    if handle not in _by_handle:
        raise ValueError(f"The handle {handle!r} is unknown, or was synchronized already.")
    return _by_handle[handle].is_done()


@compat.eager
def synchronize(handle: int) -> Any:
    """Waits for a collective, and returns its result.

    Args:
        handle: What an ``_async`` function returned. One that is unknown or used up gives None.

    Raises:
        HorovodInternalError: The ranks disagree, or one has left.

    Example:
        >>> mean_loss = hvd.synchronize(hvd.allreduce_async(loss))
    """
    operation = _by_handle.pop(handle, None)
    return operation and operation.result()
