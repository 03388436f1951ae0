"""Gives every rank the root's Keras model and optimizer."""

import contextlib
import warnings
from typing import Any, Dict, List, Sequence

from hvd_tf._core import job, objects, reductions
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._keras import compat, replica_check, table_updates
from hvd_tf._keras.compat import copying, models, optimizers
from hvd_tf._keras.subclassing import reducer_of
from hvd_tf._tensorflow import compat as tf_compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.tables import parts
from hvd_tf._tensorflow.training import (
    replica_set,
    variable_marks,
    variable_names,
    variables,
)


def key(model: Any, what: str) -> str:
    """Begins with the optimizer's name, if it has one, so that threads' models stay apart."""
    reducer = reducer_of(getattr(model, "optimizer", None))
    is_named = reducer and reducer.name and reducer.options.process_set is global_process_set
    return f"{reducer.name}/{what}" if reducer and is_named else what


def check_options(model: Any) -> None:
    """``load_model`` gives default options, so a resumed rank may not have those of the others."""
    reducer = reducer_of(model.optimizer)
    members, mine = None, None
    if reducer:
        options = reducer.options
        members = options.process_set.ranks
        is_mean = options.passes > 1 and bool(options.average_aggregated_gradients)
        mine = (
            f"op={reductions.NAMES[options.op]}, backward_passes_per_step={options.passes}, "
            f"average_aggregated_gradients={is_mean}, sharded={options.sharded}, "
            f"sync_every={options.sync_every}{f', {options.low_rank}' if options.low_rank else ''}"
        )
    everyones = objects.allgather_object((members, mine), name=key(model, "optimizer options"))
    for rank, (members, theirs) in enumerate(everyones):
        first = members[0] if members and rank in members else rank
        if everyones[first][1] not in (theirs, None):
            raise ValueError(
                f"The optimizer of rank {first} has {everyones[first][1]}, but that of rank {rank} "
                f"has {theirs}. After hvd.load_model, compile the model with "
                "hvd.DistributedOptimizer(model.optimizer, ...) to give it the same options."
            )


def build_like_peers(model: Any) -> bool:
    """Builds the model if another rank has, as by loading it. Returns whether all ranks have."""
    state = bool(model.built), models.build_config(model)
    built, configs = zip(*objects.allgather_object(state, name=key(model, "build config")))
    if all(built) or not any(configs):
        return all(built)
    if not model.built:
        with contextlib.suppress(ValueError):  # some models cannot be built from shapes alone
            models.build_from_config(model, next(filter(None, configs)))
    return all(objects.allgather_object(bool(model.built), name=key(model, "built")))


def broadcast_vocabularies(model: Any, root_rank: int) -> None:
    """A lookup layer keeps what it has adapted to in a table, and not in a variable."""
    layers = models.lookup_layers(model)
    mine = list(map(_vocabulary, layers))
    roots = objects.broadcast_object(mine, root_rank, name=key(model, "vocabularies"))
    for layer, own, wanted in zip(layers, mine, roots):
        if own != wanted:
            layer.set_vocabulary(**wanted)
    _broadcast_tables(model, root_rank)


def _broadcast_tables(model: Any, root_rank: int) -> None:
    keras, tables = compat.keras_of(model), models.mutable_tables(model)
    if not tables:
        return
    mine = [keras.backend.batch_get_value(table.export()) for table in tables]
    roots = objects.broadcast_object(mine, root_rank, name=key(model, "tables"))
    run = (lambda op: None) if tf.executing_eagerly() else keras.run
    for table, (own_keys, _), (tokens, indices) in zip(tables, mine, roots):
        run(table.remove(tf.constant(own_keys, table.key_dtype)))
        run(table.insert(tf.constant(tokens, table.key_dtype), indices))


def _vocabulary(layer: Any) -> Dict[str, Any]:
    """The arguments of ``set_vocabulary``."""
    tokens = list(layer.get_vocabulary())
    weights = getattr(layer, "idf_weights", None) if layer.output_mode == "tf_idf" else None
    idf_weights = None if weights is None else weights.numpy().tolist()[: len(tokens)]
    return dict(vocabulary=tokens, idf_weights=idf_weights)


def broadcast(model: Any, root_rank: int, local: Sequence[Any]) -> None:
    """Broadcasts the weights and the optimizer's state. In a v1 graph, other variables too."""
    # A rank that has loaded its optimizer has the slots, and the others may not have them yet.
    optimizers.build_for(model.optimizer, model)
    reducer, inner = reducer_of(model.optimizer), optimizers.innermost(model.optimizer)
    if reducer:
        table_updates.check(model.optimizer, model.trainable_weights, reducer.options)
    weights = list(filter(tf_compat.is_variable, model.weights))  # Keras 2 lists lookup tables too
    # A restore makes slots in the checkpoint's order, and ranks may have to pair them by position.
    slots = [x for y in weights for _, x in sorted(optimizers.named_slots(inner, y).items())]
    own = [*weights, *slots, *optimizers.variables_of(model.optimizer)]
    shared, name = variables.flatten(without_local(own, model, local)), key(model, "model")
    for variable in local:
        variable_marks.note_sharing(variable, 0, False)
    if reducer:
        replicas = replica_check.replicas_of(model.optimizer, reducer.exchange)
        replicas.non_trainable = list(filter(tf_compat.is_variable, model.non_trainable_weights))
    if tf.executing_eagerly():
        variables.broadcast_named(shared, root_rank, global_process_set, name)
        return
    run = compat.keras_of(model).run
    alike = [each for each in shared if not parts.of(each)]  # parts differ in their shapes
    variable_names.agree(alike, root_rank, global_process_set, f"{name}/names of variables")
    run(variables.broadcast_named(shared, root_rank, global_process_set, name))
    replica_set.restart_after_broadcast(shared, global_process_set)
    excluded = [*own, *local, *copying.left_behind(model.optimizer)]
    others = _other_global_variables(model, {*map(id, excluded)})
    run(variables.broadcast_named(others, root_rank, global_process_set, key(model, "graph")))


def _other_global_variables(model: Any, excluded: Any) -> List[Any]:
    """Those that all ranks have. A resumed rank may also hold a model that it has replaced."""
    mine = {
        (tf_compat.variable_path(each), variable_names.kind_of(each)): each
        for each in v1.global_variables()
        if id(each) not in excluded
    }
    everyones = objects.allgather_object(set(mine), name=key(model, "other variables"))
    common = set.intersection(*everyones)
    missed = [path for path, kind in mine if (path, kind) not in common]
    if missed:
        warnings.warn(
            f"Rank {job.rank()} has {len(missed)} variables outside the model that not every rank "
            f"has, such as {missed[0]!r}. They are not broadcast.",
            stacklevel=2,
        )
    return [variable for description, variable in mine.items() if description in common]


def without_local(candidates: Sequence[Any], model: Any, local: Sequence[Any]) -> List[Any]:
    """Leaves out the variables that are in ``local`` or local to the optimizer, and their slots."""
    inner, reducer = optimizers.innermost(model.optimizer), reducer_of(model.optimizer)
    local = [*local, *(x for x in model.weights if reducer and reducer.exchange.is_local(x))]
    skipped = {
        id(x) for variable in local for x in [variable, *optimizers.slots_of(inner, variable)]
    }
    return [variable for variable in candidates if id(variable) not in skipped]
