"""Reduces an optimizer's gradients while the backward pass is still making the others."""

import collections
import functools
import weakref
from typing import Any, Counter, Dict, List, Sequence, Tuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from hvd_tf._core import reductions
from hvd_tf._core.training import grouping
from hvd_tf._torch import compression
from hvd_tf._torch.ops import allreduce
from hvd_tf._torch.ops.operation import Operation
from hvd_tf._torch.ops.reduction import Reduction

Parameters = Sequence[torch.Tensor]

# Tells apart optimizers whose parameters have the same names.
_name_counts: Counter[Tuple[int, str]] = collections.Counter()
# Each parameter's hook and its owner. A new optimizer takes over from one that is out of use.
_hooks = WeakTensorKeyDictionary()
_NO_GRADIENT, _DENSE = 0, 1  # more means sparse, with one less than that many sparse dimensions


class GradientExchange:
    def __init__(
        self,
        how: Reduction,
        names: Dict[int, str],
        compressor: Any,
        passes: int,
        groups: Any,
        sparse_as_dense: bool,
    ) -> None:
        self.passes = passes
        self._how, self._given_names, self._compressor = how, names, compressor
        self._grouping, self._sparse_as_dense = groups, sparse_as_dense
        # These go by the id of a parameter.
        self._names: Dict[int, str] = {}
        self._group_of: Dict[int, Parameters] = {}
        self._counts: Counter[int] = collections.Counter()
        self._layouts: Dict[int, int] = {}
        self._sent: Dict[int, torch.Tensor] = {}
        # Held until their successors come. If zero_grad freed them all at once, malloc would
        # return their pages, and faulting those in again costs more than the reduction.
        self._last_on_cpu: Dict[int, Any] = {}
        self._operations: List[Operation] = []
        self._parameters: List[torch.Tensor] = []  # keeps those ids taken

    @property
    def is_busy(self) -> bool:
        return any(count >= self.passes for count in self._counts.values())

    @property
    def has_new_gradients(self) -> bool:
        return bool(self._counts)

    def watch(self, param_groups: Sequence[Dict[str, Any]]) -> None:
        """Catches up with parameters that were added, frozen or unfrozen. Call it between steps."""
        live = self._live(param_groups)
        if list(self._group_of) == list(map(id, live)):
            return
        self._last_on_cpu.clear()
        self._group_of = dict.fromkeys(map(id, live), ())
        for indices in grouping.cut(list(range(len(live))), live, self._grouping):
            group = [live[i] for i in indices]
            self._group_of.update((id(p), group) for p in group)
        for parameter in live:
            self._hook(parameter)

    def _live(self, param_groups: Sequence[Dict[str, Any]]) -> Parameters:
        """The trainable parameters. It names any that are new."""
        self._parameters = [p for group in param_groups for p in group["params"]]
        for position, parameter in enumerate(self._parameters):
            if id(parameter) not in self._names:
                name = self._given_names.get(id(parameter), f"parameter {position}")
                _name_counts[self._how.process_set.process_set_id, name] += 1
                count = _name_counts[self._how.process_set.process_set_id, name]
                self._names[id(parameter)] = name if count == 1 else f"{name} #{count}"
        return [p for p in self._parameters if p.requires_grad]

    def _hook(self, parameter: torch.Tensor) -> None:
        if parameter in _hooks:
            _hooks[parameter].remove()
        method = weakref.WeakMethod(self._on_gradient)

        def hook(parameter: torch.Tensor) -> None:
            on_gradient = method()
            if on_gradient:
                on_gradient(parameter)

        hook.__torch_unserializable__ = True  # type: ignore[attr-defined]
        _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if self._counts[id(parameter)] >= self.passes:
            raise AssertionError(
                f"The gradient of {self._names[id(parameter)]!r} was computed more than "
                f"backward_passes_per_step={self.passes} times before step() or synchronize()."
            )
        self._counts[id(parameter)] += 1
        self._last_on_cpu[id(parameter)] = parameter.grad if parameter.is_cpu else None
        group = self._group_of.get(id(parameter), ())
        if group and all(self._counts[id(p)] == self.passes for p in group):
            self._send(group)

    def _send(self, group: Parameters) -> None:
        dense = []
        for parameter in group:
            grad: Any = parameter.grad
            self._sent[id(parameter)] = parameter
            if grad.is_sparse and not self._sparse_as_dense:
                operation = allreduce.start_sparse(
                    grad.coalesce(), self._key(parameter), self._how.op, self._how.process_set
                )
                store = functools.partial(_store, [parameter])
                self._operations.append(operation.then(lambda grad: [grad]).then(store))
            else:
                dense.append(parameter)
        for on_gpu in (False, True):
            members = [parameter for parameter in dense if parameter.is_cuda == on_gpu]
            if members:
                self._send_dense(members)

    def _send_dense(self, group: Parameters) -> None:
        grads = [p.grad.to_dense() for p in group]  # type: ignore[union-attr]
        sent, wire, restore = compression.prepare(self._compressor, grads)
        how = self._how._replace(name=self._key(group[0]), wire=wire)
        operation = how.start(sent, in_place=True, labels=[self._names[id(p)] for p in group[1:]])
        self._operations.append(operation.then(lambda results: _store(group, restore(results))))

    def _key(self, parameter: torch.Tensor) -> str:
        return f"gradient of {self._names[id(parameter)]}"

    def finish(self, param_groups: Sequence[Dict[str, Any]], expects_sparse: bool) -> None:
        """Sends what is left, with zeros for what this rank did not compute, and waits."""
        live = self._live(param_groups)
        try:
            if live:
                self._fill_in(live, expects_sparse)
            for parameter in live:
                if id(parameter) not in self._sent:
                    group = self._group_of.get(id(parameter), [parameter])
                    self._send([p for p in group if p.requires_grad])
        finally:
            self.reset()
        self.watch(param_groups)

    def _fill_in(self, live: Parameters, expects_sparse: bool) -> None:
        """Only the ranks that have a gradient know whether it is sparse."""
        mine = torch.tensor([_layout(p.grad) for p in live], dtype=torch.int8, device="cpu")
        how = Reduction(
            f"{self._key(live[0])} and the rest", reductions.Max, 1, 1, self._how.process_set
        )
        for parameter, layout in zip(
            live, how.start([mine], inline_progress=True).result()[0].tolist()
        ):
            layout = layout or self._layouts.get(id(parameter), _DENSE + expects_sparse)
            self._layouts[id(parameter)] = layout
            if parameter.grad is None:
                parameter.grad = _zeros(parameter, layout)

    def reset(self) -> None:
        """Waits for all that is in flight, even after one has failed."""
        operations, self._operations = self._operations, []
        self._counts.clear()
        self._sent.clear()
        failures = []
        for operation in operations:
            try:
                operation.result()
            except RuntimeError as error:
                failures.append(error)
        if failures:
            raise failures[0]


def _layout(grad: Any) -> int:
    return _NO_GRADIENT if grad is None else _DENSE + (grad.sparse_dim() if grad.is_sparse else 0)


def _zeros(parameter: torch.Tensor, layout: int) -> torch.Tensor:
    if layout == _DENSE:
        return torch.zeros_like(parameter)
    indices = parameter.new_empty((layout - _DENSE, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[layout - _DENSE :]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


def _store(parameters: Parameters, grads: Sequence[Any]) -> None:
    for parameter, grad in zip(parameters, grads):
        old: Any = parameter.grad
        if old is not None and old.is_sparse and not grad.is_sparse:
            grad = grad.to_sparse(old.sparse_dim())
        if grad is not old:
            parameter.grad = grad
