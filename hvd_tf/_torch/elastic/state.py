"""The state of an elastic PyTorch job."""

import copy
from typing import Any, Dict, List, Sequence, Tuple

import torch

from hvd_tf._core.elastic.state import ObjectState
from hvd_tf._torch.elastic.sampler import ElasticSampler
from hvd_tf._torch.training.state import (
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)


class StateHandler:
    """Saves, restores and syncs one kind of object. See ``set_handler_registry``.

    Args:
        value: The object.

    Example:
        >>> set_handler_registry([(Buffer, BufferHandler), *get_handler_registry()])
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    def save(self) -> None:
        self._saved = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        self.value.load_state_dict(copy.deepcopy(self._saved))  # some keep what they are given

    def sync(self) -> None:
        self.value.load_state_dict(broadcast_object(self.value.state_dict()))


class _ModelHandler(_StateDictHandler):
    def restore(self) -> None:
        self.value.load_state_dict(self._saved)
        self.value.zero_grad()

    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class _OptimizerHandler(_StateDictHandler):
    def restore(self) -> None:
        super().restore()
        self.value.zero_grad()  # the failed step's gradients would be applied twice

    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)


_registry: List[Tuple[type, type]] = [
    (torch.nn.Module, _ModelHandler),
    (torch.optim.Optimizer, _OptimizerHandler),
    (ElasticSampler, _StateDictHandler),
    (torch.optim.lr_scheduler.LRScheduler, _StateDictHandler),
    (torch.amp.GradScaler, _StateDictHandler),
]


def get_handler_registry() -> List[Tuple[type, type]]:
    """Pairs of a type and its ``StateHandler`` class. The first that matches is used.

    Example:
        >>> set_handler_registry([(Buffer, BufferHandler), *get_handler_registry()])
    """
    return _registry


def set_handler_registry(registry: Sequence[Tuple[type, type]]) -> None:
    """Replaces the list that ``get_handler_registry`` returns, for states that are made later.

    Args:
        registry: Pairs of a type and its ``StateHandler`` class.

    Example:
        >>> set_handler_registry([(Buffer, BufferHandler), *get_handler_registry()])
    """
    _registry[:] = registry


class TorchState(ObjectState):
    """Tracks each argument as an attribute.

    Modules, optimizers, samplers, schedulers and gradient scalers are changed in place. Other
    values are replaced, and must be picklable.

    Args:
        model: A module.
        optimizer: Its optimizer.
        kwargs: Further attributes and their first values.

    Example:
        >>> state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)
    """

    _handlers: Dict[str, StateHandler]

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = dict(kwargs, model=model, optimizer=optimizer)
        handlers: Dict[str, StateHandler] = {}
        for name, value in values.items():
            handler = next((each for kind, each in _registry if isinstance(value, kind)), None)
            if handler:
                handlers[name] = handler(value)
        vars(self).update(values, _handlers=handlers)
        super().__init__(**{name: x for name, x in values.items() if name not in handlers})
        self.save()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._handlers:
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()
