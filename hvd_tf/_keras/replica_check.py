"""Where a Keras optimizer compares its replicas."""

from typing import Any, Callable, Dict, List, Sequence

from hvd_tf._keras.compat import optimizers
from hvd_tf._tensorflow.ops import keys
from hvd_tf._tensorflow.training import variable_names, whole_steps
from hvd_tf._tensorflow.training.exchange import GradientExchange
from hvd_tf._tensorflow.training.replica_set import Replicas

Update = Callable[[List[Any]], Any]


class KerasReplicas(Replicas):
    """``optimizer`` is the innermost one."""

    def __init__(self, optimizer: Any, exchange: GradientExchange) -> None:
        super().__init__(optimizer, exchange)
        self.outermost = optimizer  # `compile` may put a loss scaler around it
        self.non_trainable: List[Any] = []

    def keys_of(self, variables: Sequence[Any]) -> List[keys.VariableKey]:
        if self.graph is None:
            return keys.of_variables(variables)
        return variable_names.keys_without_numbers(variables)

    def slots_of(self, variable: Any) -> Dict[str, Any]:
        return optimizers.named_slots(self.optimizer, variable)

    def other_state(self) -> Dict[str, Any]:
        sources = [source for each in self.lists for source in each]
        slots = {id(slot) for source in sources for slot in self.slots_of(source).values()}
        others = [x for x in optimizers.variables_of(self.outermost) if id(x) not in slots]
        # The rest may be slots in a form that we do not know, of local variables.
        if not all(map(self.is_shared, sources)):
            others = [x for x in others if not len(x.shape)]
        return {f"state {i}": variable for i, variable in enumerate(others)}

    def pass_counters(self) -> List[Any]:
        reducer = self.optimizer._hvd_tf_reducer
        counters = [each._counter for each in reducer._accumulators.values()]
        return counters + (reducer._update_counter.variables() if reducer._update_counter else [])

    def buffers(self) -> Dict[str, Any]:
        return {f"buffer {i}": x for i, x in enumerate(self.non_trainable) if self.is_shared(x)}

    def build(self, variables: List[Any]) -> None:
        optimizers.build(self.outermost, variables)


def replicas_of(optimizer: Any, exchange: GradientExchange) -> KerasReplicas:
    inner = optimizers.innermost(optimizer)
    replicas = KerasReplicas.of(inner, exchange)
    if optimizer is not inner:
        replicas.outermost = optimizer
    return replicas


def checked(
    optimizer: Any, exchange: GradientExchange, sources: List[Any], update: Update
) -> Update:
    """``update`` applies reduced gradients. It runs once for each update, not for each pass."""
    replicas = replicas_of(optimizer, exchange)
    replicas.add(sources)

    def counted_update(grads: List[Any]) -> Any:
        with whole_steps.after_all(grads, exchange.options):
            grads = replicas.counted(grads, sources)
            result, combined = replicas.in_rounds(lambda: update(grads), grads, sources)
        replicas.after_update()
        return result if combined is None or replicas.graph is None else combined

    return counted_update
