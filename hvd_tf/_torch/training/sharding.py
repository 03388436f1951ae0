"""The update of ``sharded=True``: each rank steps its share, and the ranks gather the weights.

``sharded_state.py`` keeps ``optimizer.state`` ordinary for the script.
"""

import collections
import copy
import inspect
from typing import Any, Dict, List, Tuple

import torch
from torch import optim

from hvd_tf._core import job, reductions
from hvd_tf._core.binding import library
from hvd_tf._core.training import sharding
from hvd_tf._torch import compat
from hvd_tf._torch.ops import allreduce, memory, shares
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.ops.reduction import Reduction
from hvd_tf._torch.training import checksums, flattening
from hvd_tf._torch.training.exchange import GradientExchange
from hvd_tf._torch.training.sharded_state import ShardedState
from hvd_tf._torch.training.share_store import ShareStore, State, is_elementwise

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


class ShardedUpdate:
    def __init__(self, exchange: GradientExchange) -> None:
        self._exchange, self._process_set = exchange, exchange.options.process_set
        self._state = ShardedState({}, ShareStore(self._process_set))
        self._job, self._suffix = job.current(), ""
        self._versions: Dict[int, int] = {}  # of the split parameters, after their last update

    def state_of(self, optimizer: Any) -> ShardedState:
        """Takes the place of ``optimizer.state``, again after loading has replaced that."""
        if optimizer.state is not self._state:
            optimizer.state = self._state = ShardedState(optimizer.state, self._state.store)
            if optimizer._hvd_original:
                optimizer._hvd_original.state = self._state
        return self._state

    def run(self, optimizer: Any) -> None:
        state = self.state_of(optimizer)
        with state.lock:
            self._refuse_lost_edit(state)
            self._follow_job(state)
            gradients = self._exchange.take_shares()
            stepped = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
            split = {
                p: gradients.get(id(p))
                for p in stepped
                if flattening.is_split(p) and (id(p) in gradients or not p.grad.is_sparse)
            }
            for parameter in filter(state.is_stored, stepped):
                if parameter not in split or not state.store.fits(parameter):
                    state.fetch(parameter)
            self._meet(stepped, list(split))
            self._update(optimizer, state, split)
            for on_device in memory.by_device(list(split)):
                flat = [flattening.flatten(p.detach(), p) for p in on_device]
                shares.gather(flat, self._key("shares"), self._process_set)
            self._versions.update((id(p), compat.version_of(p)) for p in split)

    def _key(self, what: str) -> str:
        return self._exchange.identity.key(what)

    def _refuse_lost_edit(self, state: ShardedState) -> None:
        edit = state.lost_edit()
        if edit:
            parameter, name = edit
            raise RuntimeError(
                f"The state {name!r} of {self._exchange.name_of(parameter)!r} was changed through "
                "a tensor from before the last step. With sharded=True that is a copy, so look it "
                f"up again as optimizer.state[parameter][{name!r}] after each step."
            )

    def _follow_job(self, state: ShardedState) -> None:
        """The peers of a new job, or one that has built its optimizer again, lack this store."""
        suffix = self._exchange.identity.suffix
        if job.current() is not self._job or suffix != self._suffix:
            for parameter in filter(state.is_stored, state):
                state.fetch(parameter)
            state.store = ShareStore(self._process_set)
            self._job, self._suffix, self._versions = job.current(), suffix, {}

    def _meet(self, stepped: List[torch.Tensor], split: List[torch.Tensor]) -> None:
        """Waits until no peer is reading the state that is about to change.

        Each rank's share will overwrite the others', so weights that a script has set must agree.
        """
        labels = [self._exchange.name_of(p) + flattening.describe(p) for p in stepped]
        # An edit through `data` advances no version. On a GPU, a checksum would hold up the host.
        on_gpu = [p for p in split if p.is_cuda]
        were_set = any(self._versions.get(id(p)) != compat.version_of(p) for p in on_gpu)
        total = checksums.of([p for p in split if p.is_cpu]).sum().item()
        how = Reduction(self._key("update"), reductions.Max, self._process_set)
        mine = torch.tensor([were_set, total, ~int(total)], device="cpu")
        (votes,) = allreduce.start([mine], how, labels=labels, inline_progress=True).result()
        if votes[0] or votes[1] != ~votes[2]:
            labels = [
                f"{self._exchange.name_of(parameter)} with checksum {total} (broadcast it first)"
                for parameter, total in zip(split, checksums.of(split).tolist())
            ]
            key = self._key("weights")
            Operation(library.BARRIER, [], key, self._process_set, False, labels).result()

    def _update(self, optimizer: Any, state: ShardedState, split: Dict[torch.Tensor, Any]) -> None:
        """``split`` has this rank's share of each gradient, or None where ``grad`` is whole."""
        of_members: Dict[torch.Tensor, State] = collections.defaultdict(dict)
        member_of: Dict[torch.Tensor, torch.Tensor] = {}
        groups = [{**group, "params": []} for group in optimizer.param_groups]
        for group, given in zip(groups, optimizer.param_groups):
            for parameter in (p for p in given["params"] if p.grad is not None):
                if parameter in split:
                    member, own = self._share_of(parameter, split[parameter], state)
                else:
                    member, own = parameter, state.fetch(parameter) if parameter in state else {}
                    state.store.forget(parameter)
                group["params"].append(member)
                member_of[parameter], of_members[member] = member, own

        plain = object.__new__(optimizer._hvd_base)
        vars(plain).update(vars(optimizer), param_groups=groups, state=of_members)
        compat.step_without_hooks(type(plain))(plain)

        updated = {p: of_members[member] for p, member in member_of.items() if of_members[member]}
        stored = {p: own for p, own in updated.items() if p in split}
        state.store.write(stored, self._key("state"), self._exchange.name_of)
        for parameter, own in updated.items():
            if parameter in stored:
                state.mark_stored(parameter)
            else:
                state[parameter] = own

    def _share_of(
        self, parameter: Any, grad: Any, state: ShardedState
    ) -> Tuple[torch.Tensor, State]:
        """What the wrapped optimizer takes for a parameter, and its state."""
        share = sharding.own_share(parameter.numel(), self._process_set)

        def cut(tensor: torch.Tensor) -> torch.Tensor:
            return flattening.flatten(tensor.detach(), parameter)[share]

        weights = cut(parameter)
        weights.grad = cut(parameter.grad) if grad is None else grad
        if state.is_stored(parameter):
            return weights, state.store.share_of(parameter)
        whole = state.fetch(parameter) if parameter in state else {}
        return weights, {
            name: cut(value.to_dense()).clone() if is_elementwise(value) else copy.deepcopy(value)
            for name, value in whole.items()
        }
