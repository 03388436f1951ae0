"""The hook that gives an Estimator's evaluation the metrics of all ranks' examples."""

import functools
from typing import Any, Optional

from hvd_tf._core.process_sets import global_process_set
from hvd_tf._tensorflow import compat
from hvd_tf._tensorflow.compat import estimator as private
from hvd_tf._tensorflow.compat import v1
from hvd_tf._tensorflow.session.estimator import root_of
from hvd_tf._tensorflow.session.monitored import BroadcastGlobalVariablesHook
from hvd_tf._tensorflow.training.metrics import GraphMetrics


class CombineMetricsHook(BroadcastGlobalVariablesHook):
    """Makes ``Estimator.evaluate`` return the metrics of all ranks' examples, on every rank.

    Each rank evaluates the root's variables on its own share, which may have any size.

    Raises:
        ImportError: This TensorFlow has no Estimator.
        ValueError: When evaluation begins: a metric's state is not a sum. It names the metric.

    Example::

        results = estimator.evaluate(this_ranks_input, hooks=[hvd.CombineMetricsHook()])
    """

    def __init__(self) -> None:
        super().__init__(root_rank=0)
        compat.estimator_module()
        _wrap_estimator()
        self._metrics: Optional[GraphMetrics] = None  # during an evaluation

    def begin(self) -> None:
        if self._metrics is None:
            raise ValueError(
                "CombineMetricsHook is for Estimator.evaluate and EvalSpec. In a session of your "
                "own, call hvd.combine_metrics(metrics, session)."
            )
        super().begin()

    def end(self, session: Any) -> None:
        assert self._metrics is not None
        self._metrics.combine(session, global_process_set)  # Estimator reads the values next


@functools.lru_cache(maxsize=None)
def _wrap_estimator() -> None:
    """Estimator tells no hook what the metrics are."""
    private.wrap_evaluation(_evaluate_graph)


def _evaluate_graph(run: Any, estimator: Any, **parts: Any) -> Any:
    ours = [hook for hook in parts["all_hooks"] if isinstance(hook, CombineMetricsHook)]
    if not ours:
        return run(estimator, **parts)
    hook = ours[0]  # a second one would count everything again
    hook.root_rank = root_of(estimator) or 0
    hook._metrics = GraphMetrics(parts["eval_dict"], parts["update_op"], v1.get_default_graph())
    others = [each for each in parts["all_hooks"] if each not in ours]
    try:
        return run(estimator, **{**parts, "all_hooks": [hook, *others]})
    finally:
        hook._metrics = None
