"""Collectives on NumPy arrays, straight on the engine's C interface, with no framework."""

import ctypes
import functools
import itertools
from concurrent.futures import Future

import numpy as np

from hvd_tf._core.binding import library
from hvd_tf._core.reductions import Sum

# NumPy has no bfloat16, so its bits go in a dtype of their own.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
_calls = {}
_ids = itertools.count(1)


@functools.lru_cache(maxsize=None)
def _code(dtype):
    return library.engine().hvdtf_dtype((dtype.names or [dtype.name])[0].encode())


class EngineError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Call(Future):
    """A future list of arrays. Subclasses keep the arrays elsewhere than in host memory."""

    def __init__(self, kind, arrays, name="", op=Sum, root=0, pre=1, post=1, wire="", **fields):
        super().__init__()
        self.is_abandoned = False
        self.inputs = list(arrays)
        in_place = fields.pop("in_place", False)
        self.outputs = [
            None if kind >= library.ALLGATHER else x if in_place else self.empty(x.shape, x.dtype)
            for x in self.inputs
        ]
        if kind == library.ALLTOALL:
            splits = fields["splits"]
            self.received = fields["answer"] = (ctypes.c_int32 * len(splits))()
            fields.update(splits=type(self.received)(*splits), split_count=len(splits))
        engine = library.engine()
        tensors = [
            library.Tensor(
                _code(x.dtype),
                len(x.shape),
                (ctypes.c_int64 * len(x.shape))(*x.shape),
                x.nbytes,
                self.address(x),
                None if y is None else self.address(y),
            )
            for x, y in zip(self.inputs, self.outputs)
        ]
        context = next(_ids)
        _calls[context] = self
        request = library.Request(
            key=name.encode(),
            key_bytes=len(name.encode()),
            origin=b"",
            kind=kind,
            reduction=op,
            root=root,
            wire=engine.hvdtf_dtype(wire.encode()),
            prescale=pre,
            postscale=post,
            tensors=(library.Tensor * len(tensors))(*tensors),
            tensor_count=len(tensors),
            context=context,
            allocate=_allocate,
            is_cancelled=_is_cancelled,
            done=_done,
            **fields,
        )
        engine.hvdtf_submit(request)

    def empty(self, shape, dtype):
        return np.empty(shape, dtype)

    def address(self, array):
        assert array.flags.c_contiguous
        return array.ctypes.data

    def abandon(self):
        self.is_abandoned = True
        library.engine().hvdtf_notice_cancellation()


@library.Allocate
def _allocate(context, index, rows, first_row, size):
    call = _calls[context]
    like = call.inputs[index]
    try:
        call.outputs[index] = call.empty((rows, *like.shape[1:]), like.dtype)
    except MemoryError:
        return None
    return call.address(call.outputs[index])


@library.IsCancelled
def _is_cancelled(context):
    return _calls[context].is_abandoned


@library.Done
def _done(context, status, message):
    call = _calls.pop(context)
    if status == library.OK:
        call.set_result(call.outputs)
    else:
        call.set_exception(EngineError(status, message.decode()))


def start_allreduce(value, name="", **options):
    return Call(library.ALLREDUCE, [np.array(value)], name, **options)


def allreduce(value, name="", **options):
    return start_allreduce(value, name, **options).result()[0]


def barrier():
    allreduce(0, "barrier")
