"""What Lightning asks of a worker: its place, its collectives, and its optimizers."""

import io
import itertools
import warnings
from typing import TYPE_CHECKING, Any, Callable, Dict, Optional

import ray
import torch
import torch.distributed as dist

import hvd_tf.torch as hvd
import hvd_tf.torch.ddp  # noqa: F401  (registers the back end)
from hvd_tf._lightning import compat, predictions, uneven_data
from hvd_tf._lightning.launcher import Launcher
from hvd_tf._ray.executor import RayExecutor

if TYPE_CHECKING:
    from lightning.pytorch.strategies import ParallelStrategy
else:
    ParallelStrategy = object  # see compat.OfEitherPackage

_OPS = {"mean": hvd.Average, "avg": hvd.Average, "sum": hvd.Sum, "min": hvd.Min, "max": hvd.Max}


class HorovodRayStrategy(compat.OfEitherPackage, ParallelStrategy):
    """Runs ``fit``, ``validate``, ``test`` and ``predict`` on Ray workers that last one call.

    It starts Ray if need be, and multiplies the learning rates by the number of workers.

    Args:
        num_workers: The number of ranks.
        num_cpus_per_worker: What each reserves from Ray.
        use_gpu: Whether each gets a GPU.

    Raises:
        ValueError: A count is not positive.

    Example:
        >>> lightning.Trainer(strategy=HorovodRayStrategy(num_workers=4)).fit(model)
    """

    _lightning_base = "strategies.ParallelStrategy"
    strategy_name = "horovod_ray"
    is_distributed = True
    optimizers: Any

    def __init__(
        self, num_workers: int, num_cpus_per_worker: float = 1, use_gpu: bool = False
    ) -> None:
        self._prepare(num_workers=num_workers, cpus_per_worker=num_cpus_per_worker, use_gpu=use_gpu)

    def _prepare(self, **demand: Any) -> None:
        super().__init__()
        self.num_workers, self.use_gpu = RayExecutor(**demand).num_workers, demand["use_gpu"]
        self._demand = demand
        self._is_worker = self._is_in_trial = False
        self._device = torch.device("cpu")
        self._checkpoints: Dict[str, bytes] = {}  # the driver's checkpoint files, by path
        self._is_synchronized = False
        if not ray.is_initialized():
            ray.init()

    def _configure_launcher(self) -> None:
        self._launcher: Any = Launcher(self._demand)

    def _become_worker(self, checkpoints: Dict[str, bytes], is_in_trial: bool) -> None:
        self._is_worker, self._checkpoints, self._is_in_trial = True, checkpoints, is_in_trial
        if self.use_gpu and torch.cuda.is_available():
            self._device = torch.device("cuda", hvd.local_rank())
        elif self.use_gpu:
            warnings.warn(
                "use_gpu=True, but PyTorch sees no GPU here. Using the CPU.", stacklevel=1
            )
        # The trainer chose the accelerator for the driver's machine, which may differ from this.
        self.accelerator = compat.find(
            self._package, f"accelerators.{self._device.type.upper()}Accelerator"
        )()
        self.parallel_devices = [self._device] * hvd.local_size()
        if hasattr(self.precision_plugin, "device"):
            self.precision_plugin.device = self._device.type

    @property
    def root_device(self) -> torch.device:
        return self._device

    @property
    def global_rank(self) -> int:
        return hvd.rank() if self._is_worker else 0

    @property
    def local_rank(self) -> int:
        return hvd.local_rank() if self._is_worker else 0

    @property
    def node_rank(self) -> int:
        return hvd.cross_rank() if self._is_worker else 0

    @property
    def world_size(self) -> int:
        return self.num_workers

    @property
    def distributed_sampler_kwargs(self) -> Dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def process_dataloader(self, dataloader: Any) -> Any:
        return predictions.in_blocks(dataloader, self._package)

    def model_to_device(self: Any) -> None:
        self.model.to(self._device)

    def setup(self, trainer: Any) -> None:
        # torchmetrics and sync_batchnorm need a default group. It is made only now, because
        # Lightning's prepare_data would try to add a Gloo group to it.
        dist.init_process_group("hvd_tf")
        if self._layer_sync and trainer.state.fn == "fit":
            self.model = self._layer_sync.apply(trainer.model)
        super().setup(trainer)
        joiner = uneven_data.JoinAfterBatches()
        joiner._move_to(self._package)
        trainer.callbacks.insert(0, joiner)
        state = itertools.chain(trainer.model.named_parameters(), trainer.model.named_buffers())
        hvd.broadcast_parameters(state, root_rank=0)

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for key in {"lr", "initial_lr"} & set(group):
                    group[key] = group[key] * self.world_size
            hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        schedulers: Any = [config.scheduler for config in self.lr_scheduler_configs]
        for scheduler in schedulers:
            schedulers += getattr(scheduler, "_schedulers", [])  # those inside SequentialLR
            for key in {"base_lrs", "_last_lr"} & set(vars(scheduler)):
                vars(scheduler)[key] = [rate * self.world_size for rate in vars(scheduler)[key]]
        self.optimizers = [  # one that the module has wrapped keeps its options
            each if type(each).__module__ == "horovod.torch" else hvd.DistributedOptimizer(each)
            for each in self.optimizers
        ]

    def on_train_batch_start(self: Any, batch: Any, batch_idx: int) -> None:
        passes = self.lightning_module.trainer.accumulate_grad_batches
        self._is_synchronized = False
        for optimizer in self.optimizers:
            if optimizer.backward_passes_per_step != passes:
                optimizer.set_backward_passes_per_step(passes)

    def backward(self: Any, closure_loss: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Synchronizes before the hooks, the unscaling and the clipping that read gradients."""
        module, precision = self.lightning_module, self.precision_plugin
        closure_loss = precision.pre_backward(closure_loss, module)
        precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        if not (module.automatic_optimization and module.trainer.fit_loop._should_accumulate()):
            self._synchronize()
        return precision.post_backward(closure_loss, module)

    def _synchronize(self: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.synchronize()
        self._is_synchronized = True

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        def evaluate() -> Any:
            loss = closure()
            if not self._is_synchronized:  # training_step returned None on this rank
                self._synchronize()
            return loss

        with optimizer.skip_synchronize():
            return super().optimizer_step(optimizer, evaluate, model, **kwargs)

    def _join(self: Any) -> None:
        """Lets the ranks with more batches finish them, unless this rank is one of those."""
        if self._is_worker and not self._is_in_a_batch():
            uneven_data.join(self.lightning_module.trainer)

    def _is_in_a_batch(self: Any) -> bool:
        return self._is_worker and uneven_data.is_in_a_batch(self.lightning_module.trainer)

    def barrier(self, name: Optional[str] = None) -> None:
        self._join()
        if self._is_in_a_batch():  # unlike hvd.barrier, it fails if a rank has run out of batches
            hvd.allgather_object(None, name="barrier within a batch")

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if name not in _OPS:
            raise ValueError(f"reduce_op must be one of {', '.join(_OPS)}, not {reduce_op!r}.")
        if not (self._is_worker and isinstance(tensor, torch.Tensor)):
            return tensor
        self._join()
        result = hvd.allreduce(tensor.detach(), op=_OPS[name])
        if _OPS[name] == hvd.Average and self._is_in_a_batch():  # the mean of those that have one
            present = hvd.allreduce(torch.tensor(1, device="cpu"), op=hvd.Sum).item()
            return result if present == hvd.size() else result * (hvd.size() / present)
        return result

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._join()
        return hvd.broadcast_object(obj, src) if self._is_worker else obj

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        self._join()
        mine = (tensor if sync_grads else tensor.detach())[None]
        return hvd.allgather(mine) if self._is_worker else mine

    def save_checkpoint(
        self, checkpoint: Dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        checkpoint = self._launcher.complete(checkpoint, self.lightning_module)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: Optional[bool] = None) -> Any:
        contents = self._checkpoints.pop(str(checkpoint_path), None)
        if contents is None:
            options = {} if weights_only is None else {"weights_only": weights_only}
            return super().load_checkpoint(checkpoint_path, **options)
        # weights_only=None means False, as when Lightning loads a local file.
        return torch.load(io.BytesIO(contents), "cpu", weights_only=bool(weights_only))


class HorovodRayPlugin(HorovodRayStrategy):
    """``HorovodRayStrategy``, with the same number of workers on each host.

    Args:
        num_hosts: The number of hosts.
        num_slots: The workers on each.
        use_gpu: Whether each worker gets a GPU.
        num_workers: A total, to be placed anywhere, instead of the first two arguments.
        num_cpus_per_worker: What each worker reserves from Ray.

    Raises:
        ValueError: A count is not positive.

    Example:
        >>> lightning.Trainer(strategy=HorovodRayPlugin(num_hosts=2, num_slots=4)).fit(model)
    """

    def __init__(
        self,
        num_hosts: int = 1,
        num_slots: int = 1,
        use_gpu: bool = False,
        *,
        num_workers: Optional[int] = None,
        num_cpus_per_worker: float = 1,
    ) -> None:
        counts: Any = dict(num_hosts=num_hosts, num_workers_per_host=num_slots)
        counts = counts if num_workers is None else dict(num_workers=num_workers)
        self._prepare(**counts, cpus_per_worker=num_cpus_per_worker, use_gpu=use_gpu)
        self.num_hosts, self.num_slots = num_hosts, num_slots
