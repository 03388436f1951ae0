"""Stops Lightning's Trainer and Fabric where the ranks would not train as one job.

Lightning picks its strategy and divides the data by ``devices``, not by the job that it finds. So
with one device to see, each rank trains alone. Nothing here changes what Lightning picks.
"""

import functools
import inspect
import sys
from typing import Any

from hvd_tf._core.bootstrap import driver_link
from hvd_tf._torch.distributed import peers, trainers

_IS_ALONE_BY_DEFAULT = "_hvd_tf_is_alone_by_default"
_COUNTS = "devices=<ranks on each host> and num_nodes=<hosts>"


def wrap_connector(name: str) -> None:
    """Call it once for each of ``LIGHTNING_CONNECTORS``, when that has been imported."""
    module = sys.modules[name]
    connector_class: Any = getattr(module, trainers.LIGHTNING_CONNECTORS[name], None)
    if connector_class is None or not hasattr(module, "MPIEnvironment"):  # before Lightning 2
        return
    is_fabric = "fabric" in name
    usual = connector_class.__init__

    @functools.wraps(usual)
    def connect(connector: Any, *args: Any, **options: Any) -> None:
        usual(connector, *args, **options)
        if isinstance(connector.cluster_environment, module.MPIEnvironment):
            _require_a_device_for_each_rank(connector)
        given = inspect.signature(usual).bind(connector, *args, **options).arguments
        has_chosen = any(given.get(each, "auto") != "auto" for each in ("strategy", "devices"))
        if has_chosen or not isinstance(connector.strategy, module.SingleDeviceStrategy):
            return
        if not is_fabric:
            setattr(connector.strategy, _IS_ALONE_BY_DEFAULT, True)
        elif peers.exist():  # the loop is the script's, so no later call need show that it trains
            raise RuntimeError(_would_train_alone("Fabric"))

    connector_class.__init__ = connect
    if not is_fabric:
        _check_at_fit(module.SingleDeviceStrategy)


def _check_at_fit(strategy_class: Any) -> None:
    """A Trainer that only evaluates is right on its own, and so is one whose optimizer reduces."""
    usual = strategy_class.setup_optimizers

    @functools.wraps(usual)
    def setup_optimizers(strategy: Any, *args: Any, **options: Any) -> None:
        usual(strategy, *args, **options)
        if vars(strategy).get(_IS_ALONE_BY_DEFAULT) and peers.exist():
            from hvd_tf._torch.training.mixins import DistributedMixin  # loads the engine

            if not any(isinstance(each, DistributedMixin) for each in strategy.optimizers):
                raise RuntimeError(_would_train_alone("Trainer"))

    strategy_class.setup_optimizers = setup_optimizers


def _would_train_alone(name: str) -> str:
    cure = f'pass strategy=DDPStrategy(process_group_backend="hvd_tf"), {_COUNTS}'
    if driver_link.exists():  # which Lightning cannot see, since it has no MPI
        cure = "pass devices=1, and use hvd.DistributedOptimizer"
    return (
        f"Lightning's {name} has chosen a single device, so each of the {peers.size()} ranks would "
        f"train alone. To train as one job, {cure}. To keep it to this process on purpose, pass "
        "devices=1."
    )


def _require_a_device_for_each_rank(connector: Any) -> None:
    """Lightning checks this under torchrun. Under MPI, it leaves the spare devices' data out."""
    strategy, size = connector.strategy, connector.cluster_environment.world_size()
    divides_data = vars(connector).get("use_distributed_sampler", True)  # Fabric decides later
    if not (divides_data and hasattr(strategy, "num_processes")):
        return
    devices, hosts = strategy.num_processes, strategy.num_nodes
    if devices * hosts != size:
        raise ValueError(
            f"Lightning has devices={devices} and num_nodes={hosts}, so it would divide the data "
            f"by {devices * hosts}, but the job has {size} ranks. Pass {_COUNTS}."
        )
