"""The update of ``sharded=True``: each rank steps its share, and the ranks gather the weights.

``optimizer.state`` keeps its ordinary shapes. Its large tensors are in memory that the host's ranks
share, so any rank can save them alone.
"""

import collections
import dataclasses
import inspect
from typing import Any, Dict, Optional, Tuple

import torch
from torch import optim

from hvd_tf._core import job
from hvd_tf._core.binding import library
from hvd_tf._core.training import sharding
from hvd_tf._torch import compat
from hvd_tf._torch.ops import memory, shares
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.training import flattening
from hvd_tf._torch.training.exchange import GradientExchange

State = Dict[str, Any]

_ELEMENTWISE = [
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
]


def require_elementwise(optimizer_class: Any, defaults: Dict[str, Any]) -> None:
    def rule(kind: Any) -> Tuple[Any, Any]:
        return inspect.unwrap(kind.step), getattr(kind, "_init_group", None)

    if rule(optimizer_class) not in map(rule, _ELEMENTWISE):
        raise sharding.refusal(optimizer_class, (kind.__name__ for kind in _ELEMENTWISE))
    if defaults.get("differentiable"):
        raise ValueError("sharded=True cannot go with differentiable=True.")


@dataclasses.dataclass
class _SharedState:
    """One entry of a parameter's state."""

    parameter: torch.Tensor  # held, so that its id stays its own
    flat: torch.Tensor
    whole: torch.Tensor  # what ``optimizer.state`` holds


class ShardedUpdate:
    def __init__(self, exchange: GradientExchange) -> None:
        self._exchange, self._process_set = exchange, exchange.options.process_set
        self._shared: Dict[Tuple[int, str], _SharedState] = {}  # by a parameter's id, and a key
        self._job, self._suffix = job.current(), ""
        self._has_compared_weights = False

    def run(self, optimizer: Any) -> None:
        self._check_shared_state(optimizer.state)
        stepped = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        labels = [self._exchange.name_of(p) + flattening.describe(p) for p in stepped]
        if not self._has_compared_weights:  # each rank's share would overwrite the others'
            labels += map(self._checksum, filter(flattening.is_split, stepped))
        # A peer may still be saving the state that is about to change.
        Operation(
            library.BARRIER, [], self._key("update"), self._process_set, False, labels
        ).result()
        self._has_compared_weights = True
        gradients = self._exchange.take_shares()
        split: Dict[torch.Tensor, State] = {}  # the state of each parameter's share
        state: Dict[torch.Tensor, State] = collections.defaultdict(dict)
        groups = [{**group, "params": []} for group in optimizer.param_groups]
        for group, given in zip(groups, optimizer.param_groups):
            for parameter in (p for p in given["params"] if p.grad is not None):
                grad, own = gradients.get(id(parameter)), optimizer.state.get(parameter, {})
                is_dense = grad is not None or not parameter.grad.is_sparse
                if is_dense and flattening.is_split(parameter):
                    member, own = self._share_of(parameter, grad, own)
                    split[parameter] = own
                else:  # every rank updates all of it, so its state cannot be shared
                    member = parameter
                    own = {key: x.clone() if memory.is_borrowed(x) else x for key, x in own.items()}
                group["params"].append(member)
                state[member] = own

        plain = object.__new__(optimizer._hvd_base)
        vars(plain).update(vars(optimizer), param_groups=groups, state=state)
        compat.step_without_hooks(type(plain))(plain)

        self._allocate(split)
        state.update({p: self._merge(p, own) for p, own in split.items()})
        for parameter in stepped:
            if state.get(parameter):
                optimizer.state[parameter].update(state[parameter])
        for on_device in memory.by_device(list(split)):
            flat = [flattening.flatten(p.detach(), p) for p in on_device]
            shares.gather(flat, self._key("shares"), self._process_set)

    def _key(self, what: str) -> str:
        return self._exchange.identity.key(what)

    def _checksum(self, parameter: torch.Tensor) -> str:
        total = flattening.flatten(parameter.detach(), parameter).view(torch.uint8).sum().item()
        return f"{self._exchange.name_of(parameter)} with checksum {total} (broadcast it first)"

    def _check_shared_state(self, state: Dict[torch.Tensor, State]) -> None:
        for (_, key), shared in self._shared.items():
            parameter, whole = shared.parameter, shared.whole
            if compat.version_of(whole) and state.get(parameter, {}).get(key) is whole:
                raise RuntimeError(
                    f"The state {key!r} of {self._exchange.name_of(parameter)!r} was changed in "
                    "place. With sharded=True a host's ranks share it, so each rank's change adds "
                    f"to the others'. Assign a new tensor to optimizer.state[parameter][{key!r}]."
                )
        # The peers of a new job, or one that has built its optimizer again, lack this memory.
        suffix = self._exchange.identity.suffix
        if job.current() is not self._job or suffix != self._suffix:
            self._shared, self._job, self._suffix = {}, job.current(), suffix
            self._has_compared_weights = False

    def _shared_state(self, parameter: torch.Tensor, key: str) -> Optional[_SharedState]:
        """None if there is none yet, or if the parameter has been moved or converted since."""

        def form(x: torch.Tensor) -> Any:
            return x.dtype, x.device, x.shape, x.stride()

        shared = self._shared.get((id(parameter), key))
        return shared if shared and form(shared.whole) == form(parameter) else None

    def _share_of(self, parameter: Any, grad: Any, state: State) -> Tuple[torch.Tensor, State]:
        """What the wrapped optimizer takes for a parameter, and its state.

        ``grad`` is this rank's share of the gradient, or None if the parameter has it whole.
        """
        share = sharding.own_share(parameter.numel(), self._process_set)

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            return flattening.flatten(tensor.detach(), parameter)[share]

        weights, own = cut(parameter), dict(state)
        weights.grad = cut(parameter.grad) if grad is None else grad
        for key, value in state.items():
            shared = self._shared_state(parameter, key)
            if shared and shared.whole is value:
                own[key] = shared.flat[share]
            elif _is_elementwise(value):  # the script's own, as after load_state_dict
                own[key] = cut(value.to_dense()).clone()
        return weights, own

    def _allocate(self, split: Dict[torch.Tensor, State]) -> None:
        """Gets shared memory for the state that has none yet."""
        for group in memory.by_device(list(split)):
            missing = [
                (parameter, key)
                for parameter in group
                for key, value in sorted(split[parameter].items())
                if _is_elementwise(value) and not self._shared_state(parameter, key)
            ]
            if not missing:
                continue
            labels = [f"{key} of {self._exchange.name_of(p)}" for p, key in missing]
            like = [flattening.flatten(p.detach(), p) for p, _ in missing]
            made = shares.shared_like(like, self._key("state"), self._process_set, labels)
            for (parameter, key), flat in zip(missing, made):
                whole = flat.as_strided(parameter.shape, parameter.stride())
                self._shared[id(parameter), key] = _SharedState(parameter, flat, whole)

    def _merge(self, parameter: torch.Tensor, own: State) -> State:
        """The parameter's ordinary state, once the shared memory holds this rank's share."""
        state = dict(own)
        for key in [key for key, value in own.items() if _is_elementwise(value)]:
            shared = self._shared[id(parameter), key]
            if not memory.is_borrowed(own[key]):
                shared.flat[sharding.own_share(parameter.numel(), self._process_set)] = own[key]
            if compat.version_of(shared.whole):  # `data` counts anew, and only the script's writes
                shared.whole = shared.whole.data
            state[key] = shared.whole
        return state


def _is_elementwise(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0
