"""What the optimizers of the standalone Keras need, which only build a graph's updates."""

from typing import Any, Callable, Dict, List

from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._keras import replica_check
from hvd_tf._keras.compat import copying, optimizers, step_counter
from hvd_tf._tensorflow.training import whole_steps
from hvd_tf._tensorflow.training.sharding import replaced


def check(optimizer: Any, options: ReductionOptions) -> None:
    """Raises ValueError for what needs a say in when and how the gradients are applied."""
    kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    if type(optimizer).__name__ == "TFOptimizer":
        raise ValueError(
            f"{kind} hides its gradients. Give the optimizer inside it to "
            "hvd_tf.DistributedOptimizer, and compile the model with the result."
        )
    for option, is_set in [
        (f"backward_passes_per_step={options.passes}", options.passes > 1),
        ("sharded=True", options.sharded),
        (f"sync_every={options.sync_every}", options.sync_every > 1),
    ]:
        if is_set:
            raise ValueError(
                f"{option} needs an optimizer with apply_gradients, and {kind} has none. "
                "Drop that option, or use tf.keras."
            )


def members(base: Any) -> Dict[str, Any]:
    def get_updates(self: Any, loss: Any, params: List[Any]) -> Any:
        compute, updated = self.get_gradients, []

        def get_gradients(loss: Any, params: List[Any]) -> Any:
            updated.extend(params)
            exchange = self._hvd_tf_reducer.exchange
            count = replica_check.checked(self, exchange, params, whole_steps.passed_on)
            return count(compute(loss, params))

        in_order = step_counter.read_before_counted(loss.graph)
        with in_order, replaced(self, {"get_gradients": get_gradients}):
            updates = base.get_updates(self, loss=loss, params=params)
        if params and not updated:
            raise ValueError(
                f"{base.__name__}.get_updates does not take its gradients from "
                "self.get_gradients, so they cannot be reduced. If it wraps another optimizer, "
                "make that one the DistributedOptimizer."
            )
        optimizers.note_updated(self, updated)
        copying.restore_slots(self)
        return updates

    return {"get_updates": get_updates}


def makers(keras: Any, custom_objects: Dict[str, Any], then: Callable[[Any], None]) -> Any:
    """Custom objects for this module's ``load_model``, which builds the updates as it loads.

    They stand for every optimizer that it may meet, and call ``then`` as soon as it is made.
    """

    def maker(optimizer_class: Any) -> Callable[..., Any]:
        def make(**config: Any) -> Any:
            optimizer = optimizer_class.from_config(config)
            then(optimizer)
            return optimizer

        return make

    base = keras.optimizers.Optimizer
    # Keras looks for its own optimizers by their names in lower case.
    own = {each.__name__.lower(): each for each in optimizers.own_classes(base)}
    known = {**own, **keras.utils.get_custom_objects(), **custom_objects}
    return {k: maker(x) for k, x in known.items() if isinstance(x, type) and issubclass(x, base)}
