"""The wrapper that makes a v1 optimizer data-parallel."""

import functools
from typing import Any, Dict, Iterable, List, Optional, Tuple

from hvd_tf._core import reductions
from hvd_tf._core.process_sets import id_of
from hvd_tf._core.training import adasum
from hvd_tf._core.training.options import ReductionOptions
from hvd_tf._tensorflow import compat, reduced_gradients
from hvd_tf._tensorflow.compat import tf, v1, v1_optimizer
from hvd_tf._tensorflow.ops import keys, raw, xla_library
from hvd_tf._tensorflow.training import (
    overflows,
    pass_tracking,
    repeated_rows,
    table_updates,
    variable_marks,
    variables,
    whole_steps,
)
from hvd_tf._tensorflow.training.accumulation import Accumulator, after, densified
from hvd_tf._tensorflow.training.exchange import GradientExchange, Split
from hvd_tf._tensorflow.training.replica_set import Replicas


class _Replicas(Replicas):
    def __init__(self, optimizer: Any, exchange: GradientExchange) -> None:
        super().__init__(optimizer, exchange)
        self.accumulators: List[Accumulator] = []
        self.global_steps: Dict[str, Any] = {}
        self._global_variables: Dict[str, Any] = {}  # by name
        self.outer_scalers: Optional[List[Any]] = None  # found in the first backward pass

    def is_shared(self, variable: Any) -> bool:
        """``apply_gradients`` also takes gradients that the script has kept to each rank."""
        is_reduced = id_of(self.options.process_set) in variable_marks.sharing(variable)
        return is_reduced and super().is_shared(variable)

    def slots_of(self, variable: Any) -> Dict[str, Any]:
        return {**v1_optimizer.slots_of(self.optimizer, variable), **self._average_of(variable)}

    def _average_of(self, variable: Any) -> Dict[str, Any]:
        """``tf.train.ExponentialMovingAverage`` keeps a slot too, under its ``average_name``."""
        name = f"{compat.variable_path(variable)}/ExponentialMovingAverage:0"
        graph = self.graph
        variables = graph.get_collection_ref(v1.GraphKeys.GLOBAL_VARIABLES) if graph else []
        if len(variables) != len(self._global_variables):
            self._global_variables = {each.name: each for each in variables}
        return {"average": self._global_variables[name]} if name in self._global_variables else {}

    def other_state(self) -> Dict[str, Any]:
        found = {**v1_optimizer.non_slot_variables(self.optimizer, self.graph), **self.global_steps}
        for scaler in self.outer_scalers or []:
            found.update(v1_optimizer.scale_variables(scaler, self.graph))
        return found

    def pass_counters(self) -> List[Any]:
        return [each._counter for each in self.accumulators]

    def build(self, variables: List[Any]) -> None:
        for variable in variables:
            is_local = self.exchange.is_local(variable)
            variable_marks.note_sharing(variable, id_of(self.options.process_set), not is_local)
        v1_optimizer.create_slots(self.optimizer, variables)


class DistributedOptimizer(v1_optimizer.Wrapper):
    """What ``hvd.DistributedOptimizer`` returns for a v1 optimizer."""

    def __init__(
        self, optimizer: Any, name: Optional[str], use_locking: bool, options: ReductionOptions
    ) -> None:
        self._exchange = GradientExchange(options, name)
        super().__init__(optimizer, use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._options = options
        self._unreduced = pass_tracking.UnreducedGradients(self._exchange)
        self._replicas = functools.partial(_Replicas.of, optimizer, self._exchange)
        if tf.executing_eagerly():  # a join must find it even if it never takes a step
            self._replicas()

    def _create_or_restore_slot_variable(self, **arguments: Any) -> None:
        method = self._optimizer._create_or_restore_slot_variable
        table_updates.restore_slot_later(method, **arguments)

    def __repr__(self) -> str:
        # Libraries such as tensorflow-recommenders-addons look for "horovod" in it.
        return f"<hvd_tf's horovod.tensorflow.DistributedOptimizer of {self._optimizer!r}>"

    def register_local_var(self, var: Any) -> None:
        """Leaves this variable's gradient out of the exchange, and its value out of broadcasts."""
        self._exchange.keep_local(var)
        self._note_sharing(variables.flatten([var]), False)

    def _note_sharing(self, sources: Iterable[Any], is_shared: bool) -> None:
        for source in sources:
            variable_marks.note_sharing(source, id_of(self._options.process_set), is_shared)

    @compat.entry_point
    def minimize(self, *args: Any, **kwargs: Any) -> Any:
        """The script never sees these gradients, so their repeated rows may be merged."""
        with self._exchange.in_whole_step(repeated_rows.are_summed_by(self._optimizer)):
            return super().minimize(*args, **kwargs)

    @compat.entry_point
    def compute_gradients(self, loss: Any, *args: Any, **kwargs: Any) -> List[Tuple[Any, Any]]:
        """The wrapped optimizer's, with the gradients reduced. Each call counts its own passes."""
        pairs = self._optimizer.compute_gradients(loss, *args, **kwargs)
        grads, sources = [grad for grad, _ in pairs], [source for _, source in pairs]
        self._note_sharing([source for grad, source in pairs if grad is not None], True)
        if self._replicas().outer_scalers is None:
            self._replicas().outer_scalers = v1_optimizer.calling_scalers()
        with v1.name_scope(self.get_name()), self._exchange.scaled_by(v1_optimizer.outer_scale):
            return list(zip(self._reduced(loss, grads, sources), sources))

    def _reduced(
        self, loss: Any, grads: List[Any], sources: List[Any], split: Optional[Split] = None
    ) -> List[Any]:
        reduce = functools.partial(self._reduce, split=split)
        if self._options.passes == 1:
            return reduce(grads, sources)
        accumulator = Accumulator(self._options)
        self._replicas().accumulators.append(accumulator)
        grads = accumulator.add(grads, sources, reduce, compat.dynamic_loss_scale(loss))
        pass_tracking.record(accumulator, self, grads, sources)
        return grads

    def _reduce(self, grads: Any, sources: Any, split: Optional[Split]) -> List[Any]:
        grads = self._exchange.reduce(grads, sources, split=split)
        if self._options.sync_every == 1:
            return grads
        # A step that a loss scaler skips is no global step, so all ranks must skip it.
        is_scaled = self._replicas().outer_scalers or v1_optimizer.is_scaler(self._optimizer)
        return _with_shared_overflow(self._exchange, grads, sources) if is_scaled else grads

    @compat.entry_point
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Tuple[Any, Any]],
        global_step: Any = None,
        name: Optional[str] = None,
        **kwargs: Any,
    ) -> Any:
        """The wrapped optimizer's. Accumulated gradients are applied on their last pass only."""
        pairs, replicas = list(grads_and_vars), self._replicas()
        if global_step is not None:
            replicas.global_steps[compat.variable_path(global_step)] = global_step
        is_last = pass_tracking.is_last_pass(self, pairs)
        if is_last is None:
            self._unreduced.check(pairs)
            with whole_steps.after_all([grad for grad, _ in pairs], self._options):
                step = self._step(pairs, global_step, name, **kwargs)
            replicas.after_update()
            return step

        def apply() -> Any:
            return tf.group(self._step(pairs, global_step, None, **kwargs))

        def skip() -> Any:
            return tf.no_op() if global_step is None else tf.group(v1.assign_add(global_step, 1))

        step = tf.group(compat.cond(is_last, apply, skip), name=name or self.get_name())
        v1.add_to_collection(v1.GraphKeys.TRAIN_OP, step)
        return step

    def _step(
        self, pairs: List[Tuple[Any, Any]], global_step: Any, name: Any, **kwargs: Any
    ) -> Any:
        if self._options.sync_every == 1 or not self._exchange.has_peers():
            return self._apply(self._counted(pairs), global_step, name, **kwargs)
        self._note_sharing([source for grad, source in pairs if grad is not None], True)
        pairs = self._counted(pairs)
        apply = functools.partial(self._apply, pairs, global_step, **kwargs)
        alone, combined = self._replicas().in_rounds(apply, *map(list, zip(*pairs)))
        if tf.executing_eagerly():
            return alone
        step = tf.group(alone if combined is None else combined, name=name or self.get_name())
        train_ops = v1.get_collection_ref(v1.GraphKeys.TRAIN_OP)  # which an imported graph goes by
        train_ops[:] = [*(op for op in train_ops if op is not alone), step]
        return step

    def _counted(self, pairs: List[Tuple[Any, Any]]) -> List[Tuple[Any, Any]]:
        grads, sources = [grad for grad, _ in pairs], [source for _, source in pairs]
        for grad, source in pairs:  # which a tape or the script may have reduced
            is_new = id_of(self._options.process_set) not in variable_marks.sharing(source)
            if is_new and grad is not None:
                reductions = reduced_gradients.origin_of(grad, source).reductions
                if any(each.covers(self._options.process_set) for each in reductions):
                    self._note_sharing([source], True)
        return list(zip(self._replicas().counted(grads, sources), sources))

    def _apply(self, pairs: List[Tuple[Any, Any]], *args: Any, **kwargs: Any) -> Any:
        updated = [source for grad, source in pairs if grad is not None]
        with table_updates.applying(self._optimizer, updated, self._options):
            return self._optimizer.apply_gradients(pairs, *args, **kwargs)

    def get_slot(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimizer.get_slot(*args, **kwargs)

    def get_slot_names(self) -> List[str]:
        return self._optimizer.get_slot_names()

    def variables(self) -> List[Any]:
        return self._optimizer.variables()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)


class AdasumOptimizer(DistributedOptimizer):
    """Each rank takes its own step, and the ranks combine the changes of their weights."""

    def __init__(
        self, optimizer: Any, name: Optional[str], use_locking: bool, options: ReductionOptions
    ) -> None:
        super().__init__(optimizer, name, use_locking, options)
        self._merge, self._exchange = self._exchange, self._exchange.inactive()
        self._unreduced = pass_tracking.UnreducedGradients(self._exchange)

    def register_local_var(self, var: Any) -> None:
        super().register_local_var(var)
        self._merge.keep_local(var)

    def _reduce(self, grads: Any, sources: Any, split: Optional[Split]) -> List[Any]:
        """The gradients stay local, but a loss scaler must skip a step on all ranks or on none."""
        grads = [densified(grad, x, self._options) for grad, x in zip(grads, sources)]
        return _with_shared_overflow(self._merge, grads, sources)

    def _apply(self, pairs: List[Tuple[Any, Any]], *args: Any, **kwargs: Any) -> Any:
        shared = [var for grad, var in pairs if grad is not None and not self._merge.is_local(var)]
        self._note_sharing(shared, True)
        with after([_values(grad) for grad, _ in pairs if grad is not None]):
            step, assignments = adasum.step(
                shared,
                local_step=functools.partial(super()._apply, pairs, *args, **kwargs),
                combine=lambda changes: self._merge.reduce(changes, shared),
                copy=_copy,
                assign=lambda var, value: var.assign(value),
                after=after,
            )
        return None if tf.executing_eagerly() else tf.group(step, assignments)


def _with_shared_overflow(exchange: GradientExchange, grads: List[Any], sources: Any) -> List[Any]:
    """This rank's own gradients, with NaNs if any rank's have overflowed."""
    present = [i for i, grad in enumerate(grads) if grad is not None]
    if not (present and exchange.has_peers()):
        return grads
    names = keys.of_variables(sources)
    first = min(present, key=lambda i: (exchange.is_local(sources[i]), names[i]))
    found = raw.run(
        "allreduce",
        f"{exchange.prefix()}overflow in the gradient of {names[first].base}",
        id_of(exchange.options.process_set),
        tensors=[tf.cast(overflows.in_any([grads[i] for i in present]), tf.int32)],
        reduction=reductions.Max,
    )[0]
    grads[first] = overflows.planted(grads[first], found > 0)
    return grads


def _values(grad: Any) -> Any:
    return grad.values if isinstance(grad, tf.IndexedSlices) else grad


def _copy(var: Any) -> Any:
    """XLA has no DeepCopy, and needs none: nothing is updated in place there."""
    value = var.read_value()
    return value if xla_library.is_compiling() else tf.raw_ops.DeepCopy(x=value)
