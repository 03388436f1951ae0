"""Gives some ranks' variables the values of one of them, and sends only those that differ."""

import pickle
import zlib
from typing import Any, Dict, Iterator, List, Sequence

import numpy as np

from hvd_tf._core import job, objects
from hvd_tf._core.binding import call_site, calls, library
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.training import replicas
from hvd_tf._tensorflow.compat import tf
from hvd_tf._tensorflow.training import variable_values

_CHUNK_BYTES = 64 << 20  # read and sent at once, unless one variable has more
_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "float64": 2.0**-52}
_EPSILONS.update(complex64=_EPSILONS["float32"], complex128=_EPSILONS["float64"])


def bytes_of(variable: Any) -> int:
    return variable.shape.num_elements() * variable.dtype.size


class Equalizer:
    """Its methods are collectives of a process set, less the ranks that have joined."""

    def __init__(self, name: str, set_id: int, session: Any) -> None:
        self._name, self._set_id, self._session = name, set_id, session

    def meet(self, seconds: float) -> bool:
        """Whether all ranks came in time. All get one answer, which the engine decides."""
        name = f"{self._name}/barrier"
        call = calls.Call(library.BARRIER, name, call_site.here(), process_set=self._set_id)
        if not call.wait(seconds):
            call.cancel()
        try:
            return call.wait()
        except HorovodInternalError:
            if call.status() == library.CANCELLED:
                return False
            raise

    def gather(self, value: Any) -> Dict[int, Any]:
        """By rank, in order."""
        mine = pickle.dumps((job.rank(), value))
        parts = objects.gather_bytes(mine, self._name, self._set_id, needs_everyone=False)
        return dict(map(pickle.loads, parts))

    def equalize(self, variables: Dict[str, Any], root: int) -> Dict[str, bool]:
        """Says of each variable that differed whether by more than rounding.

        Keys pair the ranks' variables. One that the root lacks stays as it is.
        """
        sizes = {key: bytes_of(variable) for key, variable in variables.items()}
        mine = {
            key: (zlib.crc32(value.reshape(-1).view(np.uint8).data), sizes[key])
            for chunk in _chunks(sizes)
            for key, value in self._read(variables, chunk).items()
        }
        sums = self.gather(mine)
        differing = {
            key: roots[1]
            for key, roots in sums[root].items()
            if any(theirs.get(key, roots) != roots for theirs in sums.values())
        }
        if not differing:
            return {}
        large = [key for chunk in _chunks(differing) for key in self._copy(variables, chunk, root)]
        anywhere = set().union(*self.gather(large).values())
        return {key: key in anywhere for key in differing}

    def _read(self, variables: Dict[str, Any], chunk: Sequence[str]) -> Dict[str, np.ndarray]:
        held = [key for key in chunk if key in variables]
        return dict(zip(held, variable_values.read([variables[x] for x in held], self._session)))

    def _copy(self, variables: Dict[str, Any], chunk: Sequence[str], root: int) -> List[str]:
        """Returns the keys of this rank's variables that differed by more than rounding."""
        own, is_root = self._read(variables, chunk), job.rank() == root
        # As bytes, since bfloat16 cannot be pickled everywhere.
        sent = self.gather({key: x.tobytes() for key, x in own.items()} if is_root else {})[root]
        if is_root:
            return []
        roots = {key: np.frombuffer(sent[key], x.dtype).reshape(x.shape) for key, x in own.items()}
        large = [x for x in own if not _is_rounding(own[x], roots[x], variables[x].dtype)]
        variable_values.write([(variables[x], value) for x, value in roots.items()], self._session)
        return large


def _chunks(sizes: Dict[str, int]) -> Iterator[List[str]]:
    chunk: List[str] = []
    total = 0
    for key, size in sizes.items():
        if chunk and total + size > _CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
        chunk.append(key)
        total += size
    if chunk:
        yield chunk


def _is_rounding(own: np.ndarray, roots: np.ndarray, dtype: Any) -> bool:
    dtype = tf.as_dtype(dtype).base_dtype
    if dtype.name not in _EPSILONS:
        return np.array_equal(own, roots)
    if dtype.size == 2:
        own, roots = own.astype(np.float32), roots.astype(np.float32)
    largest = np.abs(roots[np.isfinite(roots)]).max(initial=0)
    limit = replicas.rounding_limit(_EPSILONS[dtype.name]) * largest
    return np.allclose(own, roots, rtol=0, atol=limit, equal_nan=True)
