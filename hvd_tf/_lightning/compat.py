"""Lightning's two packages, ``lightning.pytorch`` and ``pytorch_lightning``.

They hold the same code, but each accepts only subclasses of its own classes. So our strategy and
callbacks get their Lightning base class when an object is made, from the package in use.
"""

import functools
import importlib
import importlib.util
import sys
from typing import Any, List, Tuple

_FABRIC_OF = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def imported_packages() -> List[str]:
    return [package for package in _FABRIC_OF if package in sys.modules]


def _package_in_use() -> str:
    installed = (name for name in _FABRIC_OF if importlib.util.find_spec(name.split(".")[0]))
    return next(iter(imported_packages() or installed))


def find(package: str, path: str) -> Any:
    """A name in that package, or in its Fabric if the path starts with ``fabric``."""
    path = (
        path.replace("fabric", _FABRIC_OF[package], 1)
        if path.startswith("fabric.")
        else f"{package}.{path}"
    )
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


class OfEitherPackage:
    """Its objects also derive from the class that ``_lightning_base`` names."""

    _lightning_base: str
    _package: str
    _our_class: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if "_our_class" in vars(cls):
            return _create(cls._our_class, cls._package)
        return _create(cls, _package_in_use())

    def __reduce_ex__(self, protocol: Any) -> Tuple[Any, ...]:
        return (_create, (self._our_class, self._package), *super().__reduce_ex__(2)[2:])

    def _on_creation(self) -> None:
        """Runs for new and for unpickled objects, before they have any state."""

    def _move_to(self, package: str) -> None:
        self.__class__ = _combined(self._our_class, package)


def _create(ours: Any, package: str) -> Any:
    result = object.__new__(_combined(ours, package))
    result._on_creation()
    return result


@functools.lru_cache(maxsize=None)
def _combined(ours: Any, package: str) -> Any:
    base = find(package, ours._lightning_base)
    names = {"__module__": ours.__module__, "__qualname__": ours.__qualname__}
    return type(base)(
        ours.__name__, (ours, base), {**names, "_our_class": ours, "_package": package}
    )
