"""Brings the driver what a model made on the workers, as in its ``setup`` hook."""

import io
import pickle
from typing import Any, Dict, Iterator, Tuple

import torch
from ray import cloudpickle


def _members(module: torch.nn.Module) -> Dict[str, Any]:
    """The modules, parameters and buffers by name. A module comes before its own members."""
    return {
        **dict(module.named_modules(remove_duplicate=False)),
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def _form(member: Any) -> Any:
    """A state fits any member of the same form."""
    if isinstance(member, torch.nn.Module):
        return {name: _form(x) for name, x in _members(member).items() if torch.is_tensor(x)}
    return None if torch.nn.parameter.is_lazy(member) else member.shape


class Snapshot:
    """A worker's model as it came from the driver."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._members = model, _members(model)
        self._forms = {name: _form(member) for name, member in self._members.items()}

    def _changes(self) -> Iterator[Tuple[str, Any]]:
        """The outermost members whose state has no place in the driver's model. None if gone."""
        now = _members(self._model)
        gone = {name: None for name, x in self._members.items() if not torch.is_tensor(x)}
        taken: Tuple[str, ...] = ()
        for name, member in sorted({**gone, **now}.items()):
            if name.startswith(taken) or (member is not None and member is self._members.get(name)):
                continue
            if ({} if member is None else _form(member)) != self._forms.get(name, {}):
                taken += (f"{name}.",)
                yield name, member

    def pack_changes(self, trainer: Any) -> bytes:
        """What the driver has already goes by name, so that tied weights stay tied."""
        names = {id(trainer): (), **{id(x): (name,) for name, x in self._members.items()}}

        class Packer(cloudpickle.CloudPickler):
            def persistent_id(self, value: Any) -> Any:
                return names.get(id(value))

        file = io.BytesIO()
        Packer(file).dump(list(self._changes()))
        return file.getvalue()


def restore(packed: bytes, weights: Dict[str, Any], trainer: Any) -> None:
    """Gives the driver's model the workers' new members, and then their weights."""
    model = trainer.lightning_module
    members = _members(model)

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return members[name[0]] if name else trainer

    for name, member in Unpacker(io.BytesIO(packed)).load():
        parent, _, attribute = name.rpartition(".")
        owner = model.get_submodule(parent)
        if torch.is_tensor(member) and not isinstance(member, torch.nn.Parameter):
            vars(owner).pop(attribute, None)
            owner.register_buffer(attribute, member, persistent=name in weights)
        else:
            setattr(owner, attribute, member)
    missing, unexpected = model.load_state_dict(weights, strict=False)
    # A model that saves only a part of its weights lacks the others on both sides.
    unexplained = [*unexpected, *(set(missing) & set(model.state_dict()))]
    if unexplained:
        raise RuntimeError(
            f"The workers' model and the driver's differ in {unexplained}, so the trained weights "
            "cannot come back. Change the layers in __init__, not in a hook. The trainer's "
            "checkpoint files have the weights."
        )
