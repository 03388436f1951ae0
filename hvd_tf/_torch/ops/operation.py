"""One collective on tensors, and the integer handles that stand for such."""

import contextlib
import functools
import itertools
import os
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch

from hvd_tf._core.binding import call_site, calls, library
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.process_sets import id_of
from hvd_tf._torch.ops import memory

_NOT_THE_USERS = (call_site.OUR_FOLDER, os.path.dirname(torch.__file__) + os.sep)
# The same name may be in flight for different kinds.
_PREFIXES = ("", "broadcast of ", "allgather of ", "alltoall of ", "reducescatter of ", "", "")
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


class Operation:
    """Starts at once. ``fields`` are those of ``library.Request``."""

    def __init__(
        self,
        kind: int,
        tensors: Sequence[torch.Tensor],
        name: Optional[str],
        process_set: Any,
        in_place: bool = False,
        labels: Sequence[str] = (),
        **fields: Any,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}.")
        self._given, self._in_place = tensors, in_place
        self._finish: Optional[Callable[[Any], Any]] = None
        inputs = [memory.usable(tensor) for tensor in tensors]
        outputs: List[Any] = [None] * len(inputs)
        first_rows = [0] * len(inputs)
        if kind in (library.ALLREDUCE, library.BROADCAST):
            outputs = inputs if in_place else [memory.empty(x.shape, x) for x in inputs]
        self._outputs, self.first_rows = outputs, first_rows

        stream = None
        if any(x.is_cuda for x in inputs):
            if not all(x.is_cuda for x in inputs):
                raise HorovodInternalError(
                    f"The group {name!r} is partly on the CPU and partly not."
                )
            stream = torch.cuda.current_stream(inputs[0].device)
            stream.query()  # makes CUDA's context current on this thread
            fields.update(on_gpu=True, stream=stream.cuda_stream)
        if labels:
            encoded = [label.encode() for label in labels]
            fields.update(
                labels=(library.c_char_p * len(labels))(*encoded), label_count=len(labels)
            )
        is_inference = torch.is_inference_mode_enabled()

        def allocate(index: int, rows: int, first_row: int) -> int:
            like, first_rows[index] = inputs[index], first_row
            on_stream = torch.cuda.stream(stream) if stream else _NOTHING
            with torch.inference_mode(is_inference), on_stream:
                outputs[index] = memory.empty((rows, *like.shape[1:]), like)
            return outputs[index].data_ptr()

        buffers = [
            (_code(x.dtype), x.shape, x.nbytes, x.data_ptr(), None if y is None else y.data_ptr())
            for x, y in zip(inputs, outputs)
        ]
        key = _PREFIXES[kind] + name if name else ""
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
        return self._call.is_done()

    def result(self) -> Any:
        """Waits. Call it once."""
        self._call.wait()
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


def only(results: Sequence[Any]) -> Any:
    return results[0]


def poll(handle: int) -> bool:
    """Whether ``synchronize`` would return at once."""
    if handle not in _by_handle:
        raise ValueError(f"The handle {handle!r} is unknown, or was synchronized already.")
    return _by_handle[handle].is_done()


def synchronize(handle: int) -> Any:
    """Waits, and returns the result. For a handle that is unknown or used up, returns None."""
    operation = _by_handle.pop(handle, None)
    return operation and operation.result()
