"""The update of ``sharded=True``: each rank steps its share, and the ranks gather the weights.

``optimizer.state`` keeps its ordinary shapes. Its large tensors are in memory that the host's ranks
share, so any rank can save them alone.
"""

import collections
import dataclasses
import inspect
from typing import Any, Dict, List, Sequence, Tuple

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


def _private(state: Dict[str, Any]) -> Dict[str, Any]:
    """For a step in which every rank updates the whole parameter."""
    return {key: x.clone() if memory.is_borrowed(x) else x for key, x in state.items()}


@dataclasses.dataclass
class _SharedState:
    """One entry of a parameter's state."""

    parameter: torch.Tensor  # held, so that its id stays its own
    whole: torch.Tensor  # what ``optimizer.state`` holds
    share: torch.Tensor


class ShardedUpdate:
    def __init__(self, exchange: GradientExchange) -> None:
        self._exchange, self._process_set = exchange, exchange.options.process_set
        self._shared: Dict[Tuple[int, str], _SharedState] = {}  # by a parameter's id, and a key
        self._job, self._suffix = job.current(), ""

    def run(self, optimizer: Any) -> None:
        self._check_shared_state(optimizer.state)
        # A peer may still be saving the state that is about to change.
        Operation(library.BARRIER, [], self._key("update"), self._process_set).result()
        gradients = self._exchange.take_shares()
        split: List[Tuple[torch.Tensor, torch.Tensor]] = []
        groups = []
        state: Dict[Any, Any] = collections.defaultdict(dict)
        for group in optimizer.param_groups:
            members = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                own_state = optimizer.state.get(parameter, {})
                grad = gradients.get(id(parameter))
                if flattening.is_split(parameter) and (
                    grad is not None or not parameter.grad.is_sparse
                ):
                    member = self._share_of(parameter, parameter)
                    member.grad = (
                        self._share_of(parameter.grad, parameter) if grad is None else grad
                    )
                    state[member] = self._share_of_state(own_state, parameter)
                    split.append((parameter, member))
                else:
                    member = parameter
                    state[member] = _private(own_state)
                members.append(member)
            groups.append({**group, "params": members})

        plain = object.__new__(optimizer._hvd_base)
        vars(plain).update(vars(optimizer), param_groups=groups, state=state)
        compat.step_without_hooks(type(plain))(plain)

        for parameter, member in split:
            state[parameter] = state.pop(member)
        self._store_shares(state, [parameter for parameter, _ in split])
        for parameter, entries in state.items():
            if entries:
                optimizer.state[parameter].update(entries)
        for group in memory.by_device([parameter for parameter, _ in split]):
            flat = [flattening.flatten(p.detach(), p) for p in group]
            shares.gather(flat, self._key("shares"), self._process_set, self._labels(group))

    def _key(self, what: str) -> str:
        return self._exchange.identity.key(what)

    def _labels(self, group: Sequence[torch.Tensor]) -> List[str]:
        return [self._exchange.name_of(p) + flattening.describe(p) for p in group]

    def _share_of(self, tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        share = sharding.own_share(parameter.numel(), self._process_set)
        return flattening.flatten(tensor.detach(), parameter)[share]

    def _shared_entry(self, parameter: torch.Tensor, key: str, value: Any) -> Any:
        """None once the script has replaced the value, as ``load_state_dict`` does."""
        shared = self._shared.get((id(parameter), key))
        return shared if shared and shared.whole is value else None

    def _check_shared_state(self, state: Dict[Any, Any]) -> None:
        for (_, key), shared in self._shared.items():
            parameter, whole = shared.parameter, shared.whole
            if compat.version_of(whole) and state.get(parameter, {}).get(key) is whole:
                raise RuntimeError(
                    f"The state {key!r} of {self._exchange.name_of(parameter)!r} was changed in "
                    "place. With sharded=True a host's ranks share it, so each rank's change adds "
                    f"to the others'. Assign a new tensor to optimizer.state[parameter][{key!r}]."
                )
        # The peers of a new job, or one that has built its optimizer again, lack this memory.
        if job.current() is not self._job or self._exchange.identity.suffix != self._suffix:
            self._shared, self._job, self._suffix = (
                {},
                job.current(),
                self._exchange.identity.suffix,
            )

    def _share_of_state(self, state: Dict[str, Any], parameter: torch.Tensor) -> Dict[str, Any]:
        result = dict(state)
        for key, value in state.items():
            shared = self._shared_entry(parameter, key, value)
            if shared:
                result[key] = shared.share
            elif isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                result[key] = self._share_of(value.to_dense(), parameter).clone()
        return result

    def _store_shares(self, state: Dict[Any, Any], split: Sequence[torch.Tensor]) -> None:
        """Replaces each share in ``state`` with the whole tensor that now holds it."""
        entries = [
            (parameter, key, value)
            for parameter in split
            for key, value in state[parameter].items()
            if isinstance(value, torch.Tensor) and value.ndim > 0
        ]
        for on_gpu in False, True:
            self._allocate([(p, key) for p, key, _ in entries if p.is_cuda == on_gpu])
        for parameter, key, value in entries:
            shared = self._shared[id(parameter), key]
            if value is not shared.share:
                shared.share.copy_(value)
                # `data` has a new version counter, which counts only the script's writes.
                shared.whole = shared.whole.data
            state[parameter][key] = shared.whole

    def _allocate(self, entries: Sequence[Tuple[torch.Tensor, str]]) -> None:
        def form(x: torch.Tensor) -> Any:
            return x.dtype, x.device, x.shape, x.stride()

        def is_missing(parameter: torch.Tensor, key: str) -> bool:
            shared = self._shared.get((id(parameter), key))
            return not shared or form(shared.whole) != form(parameter)

        missing = sorted((entry for entry in entries if is_missing(*entry)), key=lambda x: x[1])
        if not missing:
            return
        labels = [f"{key} of {self._exchange.name_of(p)}" for p, key in missing]
        like = [flattening.flatten(p.detach(), p) for p, _ in missing]
        made = shares.shared_like(like, self._key("state"), self._process_set, labels)
        for (parameter, key), flat in zip(missing, made):
            whole = flat.as_strided(parameter.shape, parameter.stride())
            share = flat[sharding.own_share(len(flat), self._process_set)]
            self._shared[id(parameter), key] = _SharedState(parameter, whole, share)
