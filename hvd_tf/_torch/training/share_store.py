"""Where a sharded optimizer keeps its state, so that any one rank can read all of it.

A host's ranks share one whole copy in host memory. On the CPU, a rank's share is its part of that
copy. On a GPU the share is device memory, and a thread copies it out when any rank wants to read.
No rank touches another's GPU, so this needs no peer access.
"""

import atexit
import copy
import dataclasses
import threading
import time
import weakref
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import torch

from hvd_tf._core.binding import library
from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._core.training import sharding
from hvd_tf._torch.ops import shares
from hvd_tf._torch.ops.operation import on_stream

State = Dict[str, Any]

_POLL_SECONDS, _TIMEOUT_SECONDS = 0.01, 120


def is_elementwise(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _form(parameter: torch.Tensor) -> Tuple[Any, ...]:
    return parameter.dtype, parameter.device, parameter.shape, parameter.stride()


@dataclasses.dataclass
class _Entry:
    parameter: torch.Tensor  # held, so that its id stays its own
    form: Tuple[Any, ...]
    share: slice
    own: State = dataclasses.field(default_factory=dict)  # what the update rule works on
    on_host: Dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # whole, and flat


class ShareStore:
    """All ranks make the same calls, except of ``read``."""

    def __init__(self, process_set: Any) -> None:
        self._process_set = process_set
        self._entries: Dict[int, _Entry] = {}  # by the id of a parameter
        self._downloader: Optional[_Downloader] = None

    def fits(self, parameter: torch.Tensor) -> bool:
        """False once the parameter has been moved or converted."""
        entry = self._entries.get(id(parameter))
        return entry is not None and entry.form == _form(parameter)

    def share_of(self, parameter: torch.Tensor) -> State:
        return self._entries[id(parameter)].own

    def forget(self, parameter: torch.Tensor) -> None:
        self._entries.pop(id(parameter), None)

    def is_on_gpu(self, parameter: torch.Tensor) -> bool:
        return self._entries[id(parameter)].form[1].type == "cuda"

    def write(
        self, updated: Dict[torch.Tensor, State], key: str, name_of: Callable[[torch.Tensor], str]
    ) -> None:
        """Takes the state of this rank's shares after an update."""
        for parameter, own in updated.items():
            if not self.fits(parameter):
                share = sharding.own_share(parameter.numel(), self._process_set)
                self._entries[id(parameter)] = _Entry(parameter, _form(parameter), share)
            self._entries[id(parameter)].own = own
        entries = [self._entries[id(parameter)] for parameter in updated]
        self._allocate(entries, key, name_of)
        for entry in entries:
            for name, place in _places(entry) if entry.parameter.is_cpu else ():
                if entry.own[name].data_ptr() != place.data_ptr():
                    entry.own[name] = place.copy_(entry.own[name])
        on_gpu = [x for x in self._entries.values() if self.is_on_gpu(x.parameter)]
        if on_gpu:
            if self._downloader is None:
                self._downloader = _Downloader(self._process_set, key)
                weakref.finalize(self, self._downloader.stop)
            self._downloader.offer(on_gpu)

    def _allocate(self, entries: Sequence[_Entry], key: str, name_of: Any) -> None:
        missing = [
            (entry, name)
            for entry in entries
            for name, value in sorted(entry.own.items())
            if name not in entry.on_host and is_elementwise(value)
        ]
        if not missing:
            return
        labels = [f"{name} of {name_of(entry.parameter)}" for entry, name in missing]
        like = [
            torch.empty(entry.parameter.numel(), dtype=entry.own[name].dtype, device="cpu")
            for entry, name in missing
        ]
        for (entry, name), flat in zip(
            missing, shares.shared_like(like, key, self._process_set, labels)
        ):
            entry.on_host[name] = flat

    def read(self, parameter: torch.Tensor) -> State:
        """A new copy of the parameter's whole state. No update may be under way on this rank."""
        entry = self._entries[id(parameter)]
        _, device, shape, strides = entry.form
        if self._downloader and self.is_on_gpu(parameter):
            self._downloader.wait_for_host()
        return {
            name: entry.on_host[name].as_strided(shape, strides).to(device, copy=True)
            if is_elementwise(value)
            else copy.deepcopy(value)
            for name, value in entry.own.items()
        }


def _places(entry: _Entry) -> List[Tuple[str, torch.Tensor]]:
    """Where in host memory each of the share's tensors belongs."""
    names = [name for name, value in entry.own.items() if is_elementwise(value)]
    return [(name, entry.on_host[name][entry.share]) for name in names]


class _Downloader:
    """Copies this rank's shares from its GPU, when any rank of the host asks and before it ends.

    The ranks talk through shared counters. A rank that asks is between two updates, and no peer can
    begin the next without it, so what was last offered stays as it is meanwhile.
    """

    _NOT_HERE, _NOTHING_YET = 0, -1

    def __init__(self, process_set: Any, key: str) -> None:
        like = torch.empty(1 + process_set.size(), dtype=torch.int64, device="cpu")
        counters = shares.shared_like([like], key, process_set, ["counters"])[0].numpy()
        # The update whose state is wanted, and the last that each member has copied.
        self._wanted, self._copied = counters[:1], counters[1:]
        self._members, self._rank = list(process_set.ranks), process_set.rank()
        self._copied[self._rank] = self._NOTHING_YET
        self._offered: Tuple[int, Sequence[_Entry], Any] = (0, [], None)
        self._is_stopping = threading.Event()
        self.stop = self._is_stopping.set
        self._thread = threading.Thread(target=self._serve, name="hvd_tf shares", daemon=True)
        self._thread.start()
        _downloaders.add(self)

    def offer(self, entries: Sequence[_Entry]) -> None:
        updated = torch.cuda.current_stream(entries[0].form[1]).record_event()
        self._offered = self._offered[0] + 1, entries, updated

    def _serve(self) -> None:
        while not self._is_stopping.wait(_POLL_SECONDS):
            if self._wanted[0] > max(0, self._copied[self._rank]):
                self._copy()
        self._copy()  # a peer may yet save, after this rank has finished

    def _copy(self) -> None:
        update, entries, updated = self._offered
        if update <= max(0, self._copied[self._rank]):
            return
        stream = torch.cuda.Stream(entries[0].form[1])
        with on_stream(stream):
            stream.wait_event(updated)
            for entry in entries:
                for name, place in _places(entry):
                    place.copy_(entry.own[name])
        self._copied[self._rank] = update

    def wait_for_host(self) -> None:
        update = self._wanted[0] = self._offered[0]
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            late = [
                rank
                for rank, copied in zip(self._members, self._copied)
                if copied != self._NOT_HERE and copied < update
            ]
            if not late:
                return
            if time.monotonic() > deadline or library.engine().hvdtf_query(b"has_failed", 0) > 0:
                raise HorovodInternalError(
                    f"The state of an optimizer with sharded=True is partly on the GPU of rank "
                    f"{late[0]}, which does not answer."
                )
            time.sleep(_POLL_SECONDS / 10)

    def finish(self) -> None:
        self.stop()
        self._thread.join(_TIMEOUT_SECONDS)


_downloaders: "weakref.WeakSet[_Downloader]" = weakref.WeakSet()


@atexit.register
def _finish_downloads() -> None:
    for downloader in list(_downloaders):
        downloader.finish()
