"""What an optimizer with ``sharded=True`` adds to the class that it wraps."""

from typing import Any, Callable, Dict, Optional

import torch

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._torch import compat
from hvd_tf._torch.compression import Compression
from hvd_tf._torch.training import sharding
from hvd_tf._torch.training.exchange import GradientExchange
from hvd_tf._torch.training.mixins import DistributedMixin


class ShardedMixin(DistributedMixin):
    """Each rank updates its share of the weights."""

    _hvd_exchange: GradientExchange

    def _hvd_start(self, options: ReductionOptions, names: Dict[int, str]) -> None:
        super()._hvd_start(options, names)
        self._hvd_sharded = sharding.ShardedUpdate(self._hvd_exchange)
        self._hvd_sharded.state_of(self)

    def state_dict(self) -> Any:
        """A copy of the whole state, which later steps leave alone. Any one rank may call it."""
        with self._hvd_sharded.state_of(self).snapshot():
            return super().state_dict()  # type: ignore[misc]

    @compat.eager
    def _hvd_needs_whole(self) -> bool:
        is_builtin = self._hvd_options.compression in (Compression.none, Compression.fp16)
        return not is_builtin or compat.has_step_hooks(self)

    @compat.eager
    def _hvd_reduce(self) -> None:
        needs_whole = self._hvd_needs_whole()
        is_repeated = bool(self._hvd_who_synchronized())
        self._hvd_exchange.finish(self.param_groups, False, needs_whole, is_repeated=is_repeated)
        self._hvd_synchronized_by = "script" if needs_whole else None

    @compat.eager
    def _hvd_update(self, *args: Any, **kwargs: Any) -> Any:
        hooked: Any = torch.optim.Optimizer.profile_hook_step(ShardedMixin._hvd_update_share)
        return hooked(self, *args, **kwargs)

    def _hvd_update_share(self, closure: Optional[Callable[[], Any]] = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._hvd_exchange.has_new_gradients:
            raise RuntimeError(
                "With sharded=True, skip_synchronize() needs a synchronize() after the last "
                "backward pass, since the ranks cannot take steps of their own."
            )
        with torch.no_grad():
            self._hvd_sharded.run(self)
        return loss
