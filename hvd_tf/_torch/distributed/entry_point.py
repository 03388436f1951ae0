"""Makes ``"hvd_tf"`` a name that ``torch.distributed`` knows. Every ``import torch`` runs this.

So it loads little more, and changes nothing that another back end uses. Even ``register_backend``
would: with any plug-in, PyTorch picks another default for a group such as ``"cpu:gloo"``.
"""

from typing import Any

import torch.distributed as dist

from hvd_tf._torch.distributed import import_hooks

_NAME = "hvd_tf"


class _RegistersOnUse:
    """``Backend(name)`` looks up the attribute of that name, before any rendezvous."""

    def __get__(self, *_: Any) -> str:
        from hvd_tf._torch.distributed import rendezvous

        rendezvous.register()
        return _NAME


def offer() -> None:
    if not dist.is_available():
        return
    import_hooks.watch()
    if _NAME.upper() not in vars(dist.Backend):
        setattr(dist.Backend, _NAME.upper(), _RegistersOnUse())
