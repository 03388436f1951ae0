"""Pairs an optimizer with its counterparts on the other ranks.

Names cannot do that, since two models may have the same ones. Nor can the order of construction,
since one rank may build an optimizer twice. So optimizers pair up in the order of their steps,
and at its first step each is given a number, which goes into the keys of its gradients.
"""

import collections
import gc
import itertools
import threading
import weakref
import zlib
from typing import Any, Callable, DefaultDict, Dict, List, Sequence, Tuple

from hvd_tf._core.errors import HorovodInternalError
from hvd_tf._torch.training.parameters import ParameterState

_proposals = itertools.count(1)


class _Namesakes:
    """The optimizers on the same ranks whose first parameters have the same name."""

    def __init__(self) -> None:
        self.count = 0
        self.builders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        # By number, a weak reference that lives as long as the model's first parameter.
        self.models: Dict[int, Callable[[], Any]] = {}


_namesakes: DefaultDict[Tuple[Any, ...], _Namesakes] = collections.defaultdict(_Namesakes)
_lock = threading.Lock()


class Identity:
    def __init__(self, first_name: str, first: ParameterState, process_set: Any) -> None:
        self.suffix = ""  # of the keys
        self._name, self._process_set = first_name, process_set
        self._number, self._proposal = 0, next(_proposals)
        builder = threading.current_thread()
        self._builder = zlib.crc32(builder.name.encode(errors="replace"))
        key = (first_name, *process_set.ranks)
        with _lock:
            self._namesakes = _namesakes[key]
            self._namesakes.builders.add(builder)
            if key not in first.ordinals:  # an optimizer that is built again keeps its place
                self._namesakes.count += 1
                first.ordinals[key] = self._namesakes.count
        self._ordinal, self._first = first.ordinals[key], weakref.ref(first)

    @property
    def is_agreed(self) -> bool:
        return self._number > 0

    @property
    def number(self) -> int:
        return self._number

    @property
    def place(self) -> Tuple[str, int, int]:
        """The first parameter's name, and which of how many optimizers with that name this is."""
        return self._name, self._ordinal, self._namesakes.count

    def forget(self) -> None:
        self._number = 0

    def key(self, what: str) -> str:
        """For a blocking call. Threads step in any order, so theirs go by order of construction."""
        key = f"{what} of {self._name} and the rest"
        is_main = threading.current_thread() is threading.main_thread()
        return key if is_main or self._ordinal == 1 else f"{key} #{self._ordinal}"

    def ballot(self) -> List[int]:
        """This rank's part of an allreduce with op=Max. Negated values yield the minimum."""
        size, rank = self._process_set.size(), self._process_set.rank()
        with _lock:
            live_builders = sum(thread.is_alive() for thread in self._namesakes.builders)
        compared = [self._number, self._ordinal, self._namesakes.count, self._builder]
        # With the rank in it, no number is ever proposed twice.
        proposal = self._proposal * size + size - 1 - rank
        return [proposal, live_builders, *compared, *(-value for value in compared)]

    def accept(self, result: Sequence[int], on_any_rank: Callable[[bool], bool]) -> bool:
        """Takes the reduced ballot. Returns whether the optimizer has a new number.

        ``on_any_rank`` is a further vote, which is seldom needed.
        """
        proposal, live_builders, *extremes = result
        same_number, same_ordinal, same_count, same_builder = (
            most == -negated_least for most, negated_least in zip(extremes[:4], extremes[4:])
        )
        is_disordered = same_count and not same_ordinal
        highest_number = extremes[0]
        if is_disordered and highest_number:  # ranks may have built different models again
            is_disordered = not same_number and on_any_rank(not self._stands_for(highest_number))
        if is_disordered or (live_builders > 1 and not same_builder):
            raise HorovodInternalError(
                f"Several optimizers start with a parameter named {self._name!r}, and the ranks "
                "build or step them in different orders. Keep to one order, and drop a model that "
                "is built again; or give them different names in named_parameters."
            )
        if same_number and self.is_agreed:
            return False
        self._number, self._proposal = proposal, next(_proposals)
        self._namesakes.models[proposal] = self._first
        size = self._process_set.size()
        serial, rank = proposal // size, size - 1 - proposal % size
        self.suffix = f" #{serial}.{rank}" if rank else f" #{serial}" if serial > 1 else ""
        return True

    def _stands_for(self, number: int) -> bool:
        """Whether it has that number, or is new, and its model is or replaces the one that had."""
        if self.is_agreed:
            return self._number == number
        gc.collect()  # a model that the script has dropped may be in a cycle
        model = self._namesakes.models.get(number)
        return model is not None and model() in (None, self._first())
