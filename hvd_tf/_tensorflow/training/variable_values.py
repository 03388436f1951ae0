"""Reads and writes variables through NumPy, for which a finalized graph needs no new ops."""

from typing import Any, Dict, List, Sequence, Tuple

import numpy as np

from hvd_tf._tensorflow.compat import tf


def read(variables: Sequence[Any], session: Any) -> List[np.ndarray]:
    """``session`` is None for eager variables."""
    if session is None:
        return [np.asarray(variable.numpy()) for variable in variables]
    return list(map(np.asarray, session.run(list(variables))))


def initial_value(variable: Any) -> Any:
    """The tensor that a graph's variable is initialized from."""
    initializer = variable.initializer  # after init_from_checkpoint, it may be the op's output
    return (initializer.op if tf.is_tensor(initializer) else initializer).inputs[1]


def write(pairs: Sequence[Tuple[Any, np.ndarray]], session: Any) -> None:
    if session is None:
        for variable, value in pairs:
            variable.assign(value)
        return
    while pairs:  # variables that share an initial value need a run each
        feeds: Dict[str, np.ndarray] = {}
        initializers, later = [], []
        for variable, value in pairs:
            name = initial_value(variable).name
            if name in feeds:
                later.append((variable, value))
            else:
                feeds[name] = value.copy()  # the variable may take over the memory
                initializers.append(variable.initializer)
        session.run(initializers, feeds)
        pairs = later
