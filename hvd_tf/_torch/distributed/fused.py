"""Updates each bucket's parameters as soon as it is reduced. Experimental, as in PyTorch."""

import contextlib
import copy
import inspect
import warnings
from typing import Any, Callable, Dict, Iterable, List, Optional, Set

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from hvd_tf._torch import compat

_EMPTY_OPTION = "_allow_empty_param_list"


class _Stepper:
    """One parameter's optimizer. It works on an alias, since DDP owns the parameter's ``grad``."""

    def __init__(self, parameter: torch.Tensor, make: Callable[[List[torch.Tensor]], Any]) -> None:
        self.parameter, self._alias = parameter, parameter.detach()
        self._optimizer = make([self._alias])
        self._is_ordinary = isinstance(self._optimizer, torch.optim.Optimizer)
        if not self._is_ordinary and hasattr(self._optimizer, "step_param"):
            self._alias = parameter  # it leaves grad alone, and scripts look up its state

    def __setstate__(self, state: Dict[str, Any]) -> None:
        """``pickle`` gives the alias memory of its own."""
        vars(self).update(state)
        self._alias.data = self.parameter.data

    @property
    def options(self) -> Dict[str, Any]:
        if self._is_ordinary:
            return self._optimizer.param_groups[0]
        return getattr(self._optimizer, "defaults", {})  # PyTorch asks only for step_param

    def step(self, grad: torch.Tensor) -> None:
        if self._is_ordinary:
            self._alias.grad = grad
            self._optimizer.step()
            self._alias.grad = None
        elif hasattr(self._optimizer, "step_param"):
            self._optimizer.step_param(self._alias, grad)
        else:
            self._optimizer.step([grad])

    def save(self) -> Dict[str, Any]:
        return {"shape": list(self._alias.shape), "state": self._optimizer.state.get(self._alias)}

    def load(self, saved: Dict[str, Any]) -> None:
        if saved["shape"] != list(self._alias.shape):
            raise ValueError(
                f"A state for shape {saved['shape']} does not fit {list(self._alias.shape)}."
            )
        self._optimizer.state.pop(self._alias, None)
        if saved["state"] is None:
            return
        state = copy.deepcopy(saved["state"])
        if self._is_ordinary:  # it knows which of its tensors belong on the device
            self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": {0: state}})
        else:
            self._optimizer.state[self._alias] = tree_map_only(
                torch.Tensor, lambda x: x.to(self._alias.device) if x.dim() else x, state
            )


class OptimizerHookState:
    """The optimizer that ``hook_then_optimizer`` runs, with its state for each parameter.

    Args:
        optimizer_class: A class of ``torch.optim``, or one of PyTorch's functional optimizers.
            Of the latter it takes an instance too, as PyTorch's ``_OptimizerHookState`` does.
        *args: That class's arguments, less the parameters. For an instance, only ``params``:
            the parameters to update, by default all.
        **kwargs: Likewise.

    Raises:
        ValueError: The class cannot update one parameter at a time, as LBFGS cannot.

    Example:
        >>> state = ddp.OptimizerHookState(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    """

    functional_optimizer: Any = None  # one with step_param, which serves all parameters
    params_to_optimize: Optional[Set[torch.Tensor]] = None

    def __init__(self, optimizer_class: Any = None, *args: Any, **kwargs: Any) -> None:
        optimizer_class = kwargs.pop("functional_optim", optimizer_class)  # PyTorch's name
        if not callable(optimizer_class):
            self._adopt(optimizer_class, *args, **kwargs)
            optimizer_class, args, kwargs = type(optimizer_class), (), {}
        step = getattr(optimizer_class, "step", None)
        closure = step and inspect.signature(step).parameters.get("closure")
        if not (step or hasattr(optimizer_class, "step_param")) or (
            closure and closure.default is closure.empty
        ):
            raise ValueError(f"{optimizer_class!r} cannot update one parameter from its gradient.")
        self._class, self._args, self._kwargs = optimizer_class, args, kwargs
        if not self.functional_optimizer and _takes_no_parameters(optimizer_class):
            kwargs = {**kwargs, _EMPTY_OPTION: True}
            self.functional_optimizer = optimizer_class([], *args, **kwargs)
        self._steppers: Dict[int, _Stepper] = {}  # in the order in which DDP first showed them
        self._unclaimed: List[Dict[str, Any]] = []  # loaded for parameters that are yet to come
        trial = _Stepper(torch.zeros(1, 1), self._make)  # checks the arguments
        self._lr: Any = trial.options.get("lr")

    def _adopt(self, optimizer: Any, params: Optional[Iterable[torch.Tensor]] = None) -> None:
        if not hasattr(optimizer, "step_param"):
            raise ValueError(
                f"Expected an optimizer's class, or an instance with step_param, not {optimizer!r}."
            )
        self.functional_optimizer = optimizer
        self.params_to_optimize = None if params is None else set(params)

    def __setstate__(self, state: Dict[str, Any]) -> None:
        """In a copy or a pickle, the parameters have new ids."""
        vars(self).update(state)
        self._steppers = {id(stepper.parameter): stepper for stepper in self._steppers.values()}

    @property
    def lr(self) -> float:
        """The learning rate. Assign to it between steps."""
        return self._lr

    @lr.setter
    def lr(self, rate: float) -> None:
        self._lr = rate
        if self.functional_optimizer:
            self.functional_optimizer.defaults["lr"] = rate
        for stepper in self._steppers.values():
            stepper.options["lr"] = rate

    def state_dict(self, parameters: Optional[Iterable[torch.Tensor]] = None) -> Dict[str, Any]:
        """Returns the rate and each parameter's state, for ``torch.save``.

        Args:
            parameters: ``model.parameters()``, to save in their order. Without it, the order is
                that of DDP's buckets, which depends on DDP's options.

        Example:
            >>> torch.save(state.state_dict(model.parameters()), path)
        """
        if parameters is None:
            states = [stepper.save() for stepper in self._steppers.values()] + self._unclaimed
        else:
            states = [self._stepper(parameter).save() for parameter in parameters]
        return {"lr": self._lr, "by_model": parameters is not None, "parameters": states}

    def load_state_dict(
        self, saved: Dict[str, Any], parameters: Optional[Iterable[torch.Tensor]] = None
    ) -> None:
        """Restores what ``state_dict`` returned.

        Args:
            saved: The result of ``state_dict``.
            parameters: ``model.parameters()``, if ``state_dict`` was given them.

        Raises:
            ValueError: The state does not fit the parameters, or only one call was given them.

        Example:
            >>> state.load_state_dict(torch.load(path), model.parameters())
        """
        if saved["by_model"] != (parameters is not None):
            raise ValueError("Pass parameters to both state_dict and load_state_dict, or neither.")
        self._unclaimed = []
        steppers = list(
            self._steppers.values() if parameters is None else map(self._stepper, parameters)
        )
        if steppers and len(steppers) != len(saved["parameters"]):
            raise ValueError(
                f"The state has {len(saved['parameters'])} parameters, not {len(steppers)}."
            )
        for stepper, state in zip(steppers, saved["parameters"]):
            stepper.load(state)
        self._unclaimed = saved["parameters"][len(steppers) :]
        self.lr = saved["lr"]

    def _make(self, parameters: List[torch.Tensor]) -> Any:
        if self.functional_optimizer:
            return self.functional_optimizer
        # PyTorch's functional classes warn for each instance, whatever the filters. Once will do.
        is_repeat = hasattr(self, "_lr") and not hasattr(self._class, "add_param_group")
        with warnings.catch_warnings(record=True) if is_repeat else contextlib.nullcontext():
            return self._class(parameters, *self._args, **self._kwargs)

    def _updates(self, parameter: torch.Tensor) -> bool:
        return self.params_to_optimize is None or parameter in self.params_to_optimize

    def _stepper(self, parameter: torch.Tensor) -> _Stepper:
        if id(parameter) not in self._steppers:
            stepper = self._steppers[id(parameter)] = _Stepper(parameter, self._make)
            if not self.functional_optimizer:
                stepper.options["lr"] = self._lr
            if self._unclaimed:
                stepper.load(self._unclaimed.pop(0))
        return self._steppers[id(parameter)]


def hook_then_optimizer(hook: Callable[..., Any], state: OptimizerHookState) -> Callable[..., Any]:
    """Returns a DDP hook that reduces a bucket, and then updates its parameters.

    The script calls no ``optimizer.step()``. Errors of either part come out of ``backward``.

    Args:
        hook: A communication hook, ours or PyTorch's.
        state: The optimizer.

    Example:
        >>> model.register_comm_hook(None, ddp.hook_then_optimizer(ddp.allreduce_hook, state))
    """
    # By id, the parameters for which this rank has no gradient. Whether a peer has one shows only
    # once DDP has ended its backward pass, which leaves `grad` at None if no rank does.
    postponed: Dict[int, _Stepper] = {}

    @torch.no_grad()
    @compat.eager
    def update_postponed() -> None:
        while postponed:
            _, stepper = postponed.popitem()
            if stepper.parameter.grad is not None:
                stepper.step(stepper.parameter.grad)

    @compat.eager
    def fused(hook_state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer, steppers = bucket.buffer(), [state._stepper(p) for p in bucket.parameters()]
        grads = [] if buffer.is_sparse else bucket.gradients()
        due = []
        for stepper, grad in zip(steppers, grads or [buffer]):
            postponed.pop(id(stepper.parameter), None)  # left by a pass that failed
            if not state._updates(stepper.parameter):
                continue
            # Under DDP's Join, a rank without data runs the hook outside any backward pass.
            if stepper.parameter.grad is None and compat.is_in_backward():
                postponed[id(stepper.parameter)] = stepper
            else:
                due.append((stepper, grad))
        if postponed and bucket.is_last():
            # DDP queues its own callback after this hook, so ours queues itself again behind it.
            compat.call_after_backward(lambda: compat.call_after_backward(update_postponed))

        @torch.no_grad()
        @compat.eager
        def update(reduced: Any) -> torch.Tensor:
            result = reduced.value()
            result = result[0] if isinstance(result, list) else result
            if result is not buffer:
                buffer.copy_(result)
            for stepper, grad in due:
                stepper.step(_laid_out_like(stepper.parameter, grad))
            return buffer

        return hook(hook_state, bucket).then(update)

    return fused


def _hook_then_optimizer(hook: Callable[..., Any], optimizer_state: OptimizerHookState) -> Any:
    """``hook_then_optimizer``, with PyTorch's names."""
    return hook_then_optimizer(hook, optimizer_state)


def _takes_no_parameters(kind: Any) -> bool:
    return hasattr(kind, "step_param") and _EMPTY_OPTION in inspect.signature(kind).parameters


def _laid_out_like(parameter: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """DDP stores a gradient with its parameter's strides, but presents it as contiguous."""
    if grad.is_sparse or parameter.is_contiguous():
        return grad
    return grad.as_strided(grad.shape, torch.empty_like(parameter, device="meta").stride())
