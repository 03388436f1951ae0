"""Where every Keras writes and reads a model's files."""

import contextlib
import functools
import inspect
from typing import Any, Callable, Iterator, Optional

from hvd_tf._keras.compat import Keras

_HDF5 = (".h5", ".hdf5", ".keras")


def can_hold_chunks(keras: Keras, path: str, is_whole_model: bool) -> bool:
    if keras.is_3:
        return path.endswith(".keras" if is_whole_model else ".weights.h5")
    return not (is_whole_model or path.endswith(_HDF5))


def before_saving(keras: Keras, check: Callable[[Any, Any, bool], None]) -> None:
    """The function gets the model, the path, and whether more than the weights is to be saved."""

    def checked(method: Any, is_whole_model: bool) -> Any:
        @functools.wraps(method)
        def save(model: Any, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(method).bind(model, *args, **kwargs).arguments
            check(model, given["filepath"], is_whole_model)
            return method(model, *args, **kwargs)

        return save

    model_class = keras.module("models" if keras.is_3 else "engine.training").Model
    model_class.save = checked(model_class.save, True)
    model_class.save_weights = checked(model_class.save_weights, False)


def before_old_hdf5(keras: Keras, check: Callable[[Any], None]) -> None:
    """The function gets each layer that is saved to such a file, or loaded from one."""
    folder = "saving.legacy" if keras.version >= (2, 11) else "saving"
    module = keras.module(
        "legacy.saving.legacy_h5_format" if keras.is_3 else f"{folder}.hdf5_format"
    )
    usual = module._legacy_weights

    def _legacy_weights(layer: Any) -> Any:
        check(layer)
        return usual(layer)

    module._legacy_weights = _legacy_weights


def wrap_optimizer_files(keras: Keras, save: Any, load: Any) -> None:
    """Of Keras 3. The functions get ``(keras, the usual method, optimizer, store)``."""
    base = keras.module("optimizers.base_optimizer").BaseOptimizer
    for name, wrapper in ("save_own_variables", save), ("load_own_variables", load):
        bound = functools.partial(wrapper, keras, getattr(base, name))
        setattr(base, name, lambda optimizer, store, bound=bound: bound(optimizer, store))


@contextlib.contextmanager
def restoring_afterwards(optimizer: Any) -> Iterator[None]:
    """Keeps a pending ``tf.train.Checkpoint`` from the slots that Keras 3 makes in this block.

    It would give a part the whole table's slot, and TensorFlow's lists hide the error of that.
    """
    holders = [x for x in (optimizer, optimizer._variables) if hasattr(x, "_deferred_dependencies")]
    waiting = [dict(holder._deferred_dependencies) for holder in holders]
    for holder in holders:
        holder._deferred_dependencies.clear()
    try:
        yield
    finally:
        for holder, positions in zip(holders, waiting):
            holder._deferred_dependencies.update(positions)
    for holder, positions in zip(holders, waiting):
        for name in positions:
            child = holder._lookup_dependency(name)
            if child is not None:
                holder._handle_deferred_dependencies(name, child)


def group_of(store: Any, keras: Keras, free_name: Optional[str]) -> Any:
    """The HDF5 group behind a store of Keras 3, which itself takes only whole arrays, or None.

    A store makes its group at the first write, for which a caller that writes gives a free name.
    """
    if not keras.is_3 or type(store).__name__ not in ("Group", "H5Entry", "H5IOStore"):
        return None
    if free_name:
        store[free_name] = keras.module("ops").zeros([0]).numpy()
    group = vars(store).get("_h5_entry_group", vars(store).get("group", store))
    if free_name:
        del group[free_name]
    return group


def dataset_of(group: Any, name: str, keras: Keras) -> Any:
    """Later releases refuse links to other files."""
    safely = getattr(keras.module("saving.saving_lib"), "safe_get_h5_dataset", None)
    return safely(group, name) if safely else group[name]
