"""The state of an elastic TensorFlow job."""

from typing import Any, Dict, Iterable, Optional

import numpy as np

from hvd_tf._core.elastic.state import ObjectState
from hvd_tf._core.process_sets import global_process_set
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import tf, v1
from hvd_tf._tensorflow.training import (
    accumulation,
    replica_set,
    skipped_broadcasts,
    variable_names,
    variable_values,
)
from hvd_tf._tensorflow.training.variables import flatten


class VariableState(ObjectState):
    """Values go through NumPy, so a finalized graph will do, and a failed sync changes nothing."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.save()

    def _tracked(self) -> Dict[Any, Any]:
        """The variables, by keys that are the same on all ranks."""
        raise NotImplementedError

    def _session(self) -> Any:
        """None for eager variables."""
        raise NotImplementedError

    def _read(self) -> Dict[Any, Any]:
        session, tracked = self._session(), self._tracked()
        if session is None:
            return {key: variable.numpy() for key, variable in tracked.items()}
        return {key: np.array(value) for key, value in session.run(tracked).items()}

    def _write(self, values: Dict[Any, Any]) -> None:
        session = self._session()
        pairs = [(x, values[key]) for key, x in self._tracked().items() if key in values]
        # A new worker has made no backward pass yet, so the others give up theirs.
        for variable in accumulation.variables_of_unfinished_updates():
            if compat.graph_of(variable) is (session and session.graph):
                shape = [size or 0 for size in variable.shape.as_list()]
                pairs.append((variable, np.zeros(shape, variable.dtype.as_numpy_dtype)))
        variable_values.write(pairs, session)

    def save(self) -> None:
        self._saved_values = self._read()
        super().save()

    def restore(self) -> None:
        self._write(self._saved_values)
        super().restore()

    def sync(self) -> None:
        if self._session() is None:  # gradients pair up by names, which Keras may have numbered
            variables = list(self._tracked().values())
            variable_names.agree(variables, 0, global_process_set, "<names in the elastic state>")
        own = self._read()
        values = self._bcast_object(own)
        for key, variable in self._tracked().items():
            theirs = np.shape(values[key]) if key in values else None
            # Only a graph's other variables have names for keys, and ranks may differ in those.
            if theirs != np.shape(own[key]) and not (theirs is None and isinstance(key, str)):
                raise ValueError(
                    f"Rank {self._rank()} has {compat.variable_path(variable)!r} with shape "
                    f"{np.shape(own[key])}, where the state of rank 0 has {theirs}. Every worker "
                    "must build the same model."
                )
        self._write(values)
        skipped_broadcasts.note_synced(x for key, x in self._tracked().items() if key in values)
        replica_set.restart_all()
        super().sync()


class TensorFlowState(VariableState):
    """Tracks variables, and each further keyword as an attribute.

    Args:
        variables: By default, the graph's global variables. They must be initialized.
        session: For a graph's variables; by default, the default session.
        kwargs: The attributes and their first values.

    Raises:
        ValueError: There are no variables to track, or a graph's variables have no session.

    Example:
        >>> state = hvd.elastic.TensorFlowState(session=session, step=0)
    """

    def __init__(
        self, variables: Optional[Iterable[Any]] = None, session: Any = None, **kwargs: Any
    ) -> None:
        self.session = session or v1.get_default_session()
        graph: Any = getattr(self.session, "graph", None)
        if variables is None and graph is None:
            raise ValueError("TensorFlowState needs the variables, or a session that has them.")
        self.variables = list(
            graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES) if variables is None else variables
        )
        if graph is None and not tf.executing_eagerly():
            raise ValueError("TensorFlowState needs a session for a graph's variables.")
        super().__init__(**kwargs)

    def _tracked(self) -> Dict[Any, Any]:
        return dict(enumerate(flatten(self.variables)))

    def _session(self) -> Any:
        return compat.raw_session(self.session)
