"""Requests on NumPy arrays, through the binding that PyTorch uses, with no framework."""

import ctypes

import numpy as np

from hvd_tf._core.binding import calls, library
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.reductions import Sum

# NumPy has no bfloat16, so its bits go in a dtype of their own.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


class Call(calls.Call):
    """Gives a list of arrays. Subclasses keep the arrays elsewhere than in host memory."""

    def __init__(self, kind, arrays, name="", op=Sum, root=0, pre=1, post=1, wire="", **fields):
        inputs = self.inputs = list(arrays)
        in_place = fields.pop("in_place", False)
        empty, address = self.empty, self.address
        keeps_shape = kind in (library.ALLREDUCE, library.BROADCAST, library.RECV)
        outputs = self._outputs = [
            None if not keeps_shape else x if in_place else empty(x.shape, x.dtype) for x in inputs
        ]
        outputs[:] = fields.pop("outputs", outputs)
        if kind in (library.SEND, library.RECV, library.SHARE_MEMORY):
            self.receipt = fields["receipt"] = (ctypes.c_int64 * 2)()
        if kind == library.ALLTOALL:
            splits = fields["splits"]
            self.received = fields["answer"] = (ctypes.c_int32 * len(splits))()
            fields.update(splits=type(self.received)(*splits), split_count=len(splits))

        def allocate(index, rows, first_row):
            outputs[index] = empty((rows, *inputs[index].shape[1:]), inputs[index].dtype)
            return address(outputs[index])

        buffers = [
            (_code(x.dtype), x.shape, x.nbytes, address(x), None if y is None else address(y))
            for x, y in zip(inputs, outputs)
        ]
        options = dict(wire=calls.dtype_code(wire), prescale=pre, postscale=post, **fields)
        super().__init__(
            kind, name, "", buffers, None, allocate, reduction=op, root=root, **options
        )

    @staticmethod
    def empty(shape, dtype):
        return np.empty(shape, dtype)

    @staticmethod
    def address(array):
        assert array.flags.c_contiguous
        return array.ctypes.data

    def result(self):
        self.wait()
        return self._outputs

    def exception(self):
        try:
            self.result()
        except HorovodInternalError as error:
            return error


def _code(dtype):
    return calls.dtype_code((dtype.names or [dtype.name])[0])


def start_allreduce(value, name="", **options):
    return Call(library.ALLREDUCE, [np.array(value)], name, **options)


def allreduce(value, name="", **options):
    return start_allreduce(value, name, **options).result()[0]


def start_send(value, peer, name="", **options):
    return Call(library.SEND, [np.array(value)], name, root=peer, **options)


def start_recv(like, peer, name="", **options):
    return Call(library.RECV, [np.asarray(like)], name, root=peer, **options)


def send(value, peer, name="", **options):
    start_send(value, peer, name, inline_progress=True, **options).result()


def recv(like, peer, name="", **options):
    return start_recv(like, peer, name, inline_progress=True, **options).result()[0]


def barrier():
    allreduce(0, "barrier")
