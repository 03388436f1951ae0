"""What changes in step with an optimizer: its model's buffers, its schedulers and its scaler.

They refer to the optimizer or its parameters, but nothing refers back. So they are looked up among
the live objects, which is slow, and is done only when a rank has missed updates.
"""

import collections
import gc
from typing import Any, Dict, Iterable, List, Sequence, Set, Tuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler


def _with_subclasses(classes: Iterable[type]) -> Set[type]:
    return {x for each in classes for x in (each, *_with_subclasses(type.__subclasses__(each)))}


class Companions:
    def __init__(self) -> None:
        gc.collect()  # what the script has dropped must not be taken for what it uses
        # An instance refers to its class. A list of all objects would also hold the tuples that
        # other threads are building, and make them fail.
        classes = _with_subclasses([nn.Module, LRScheduler, torch.amp.GradScaler])
        self._objects = [each for each in gc.get_referrers(*classes) if type(each) in classes]

    def _instances(self, kind: type) -> List[Any]:
        return [each for each in self._objects if issubclass(type(each), kind)]

    def buffers(
        self, parameters: Sequence[torch.Tensor], shared: Set[int]
    ) -> Dict[Tuple[int, str], torch.Tensor]:
        """The saved buffers of the modules that have some of these parameters.

        All of a module's trainable parameters must have their ids in ``shared``. A key is the place
        of a module's first parameter among these, and the name within the smallest such module, so
        that it does not depend on wrappers that only some ranks have.
        """
        places = {id(p): i for i, p in enumerate(parameters)}
        owners = []
        for module in self._instances(nn.Module):
            if not hasattr(module, "training"):  # its constructor has failed, or is still running
                continue
            own = [places[id(p)] for p in module.parameters() if id(p) in places]
            is_shared = all(id(p) in shared for p in module.parameters() if p.requires_grad)
            if own and is_shared and next(module.buffers(), None) is not None:
                owners.append((len(list(module.modules())), own[0], module))
        found: Dict[int, Any] = {}
        for _, place, module in sorted(owners, key=lambda owner: owner[:2]):
            saved = set(map(id, module.state_dict(keep_vars=True).values()))
            for name, buffer in module.named_buffers():
                if id(buffer) in saved:
                    found.setdefault(id(buffer), ((place, name), buffer))
        return dict(found.values())

    def schedulers(self, optimizer: Any) -> Dict[str, LRScheduler]:
        """By class. Several of one class are left to what holds them, as ``SequentialLR`` does."""
        by_class = collections.defaultdict(list)
        for each in self._instances(LRScheduler):
            # Wrappers of an optimizer share its groups.
            if "optimizer" in vars(each) and each.optimizer.param_groups is optimizer.param_groups:
                by_class[type(each).__qualname__].append(each)
        return {name: found[0] for name, found in by_class.items() if len(found) == 1}

    def scalers(self) -> List[Any]:
        return [each for each in self._instances(torch.amp.GradScaler) if each.is_enabled()]
