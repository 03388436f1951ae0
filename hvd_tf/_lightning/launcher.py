"""Sends a trainer's call to new workers, and brings the outcome back. It needs no shared disk."""

import functools
import inspect
import os
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Optional

import torch
from ray import cloudpickle

import hvd_tf.torch as hvd
from hvd_tf._lightning import compat, new_layers, predictions, tune
from hvd_tf._ray.executor import RayExecutor

_CALLBACK_FIELDS = ("dirpath", "best_model_path", "best_model_score", "last_model_path")


class Launcher:
    """Has the methods of Lightning's ``_Launcher``."""

    is_interactive_compatible = True

    def __init__(self, demand: Dict[str, Any]) -> None:
        self._demand = demand
        # The workers' checkpoint at the end of the last fit, less the weights, and their model.
        self._trained: Optional[Dict[str, Any]] = None
        self._model: Any = None

    def __getstate__(self) -> Dict[str, Any]:
        """The workers get a copy of the trainer, and need no old optimizer state."""
        return {**vars(self), "_trained": None, "_model": None}

    def complete(self, checkpoint: Dict[str, Any], model: Any) -> Dict[str, Any]:
        """Adds what only the workers had to a checkpoint that the driver has made."""
        if self._trained is None or model is not self._model:
            return checkpoint
        is_whole = "optimizer_states" in checkpoint  # not so with weights_only=True
        trained = {key: x for key, x in self._trained.items() if is_whole or key in checkpoint}
        return {**checkpoint, **trained}

    def kill(self, signum: Any) -> None:
        """Nothing to do: ``launch`` ends the workers on any exception."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        # A ckpt_path of "best" or "last" means a file of the driver's, so resolve it here.
        path = given["ckpt_path"] = trainer._checkpoint_connector._select_ckpt_path(
            trainer.state.fn, given.get("ckpt_path"), given["model"] is not None, True
        )
        flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
        call = cloudpickle.dumps((trainer, function, given, _read([path]), tune.in_trial(), flags))
        passed_on = ("PL_", "HOROVOD_", "HVD_TF_", "CUBLAS_", "NCCL_")
        env = {name: value for name, value in os.environ.items() if name.startswith(passed_on)}
        executor = RayExecutor(**self._demand)
        try:
            executor.start(extra_env_vars=env)
            calls = executor._begin(_work, [call], None)
            outcomes = executor._running().results(calls, lambda report: tune.report(*report))
        finally:
            executor.shutdown()
        first, *others = map(cloudpickle.loads, outcomes)
        if trainer.state.fn == "fit":
            self._trained, self._model = first["checkpoint"], trainer.lightning_module
        _restore_on_driver(trainer, first)
        if trainer.state.fn != "predict":
            return first["result"]
        return predictions.merge([each["result"] for each in (first, *others)], first["nested"])


def _read(paths: Iterable[Any]) -> Dict[str, bytes]:
    return {str(path): Path(path).read_bytes() for path in paths if path and os.path.isfile(path)}


def _work(call: bytes) -> bytes:
    hvd.init()
    trainer, function, arguments, checkpoints, is_in_trial, flags = cloudpickle.loads(call)
    find = functools.partial(compat.find, trainer.strategy._package)
    find("utilities.rank_zero_only").rank = hvd.rank()
    torch.use_deterministic_algorithms(flags[0])
    torch.backends.cudnn.benchmark = flags[1]
    find("fabric.utilities.seed.reset_seed")()
    trainer.strategy._become_worker(checkpoints, is_in_trial)
    model = arguments["model"] if arguments["model"] is not None else trainer.lightning_module
    snapshot = new_layers.Snapshot(model)
    outcome = {"result": function(**arguments)}
    hvd.join()
    is_fit = trainer.state.fn == "fit"
    # Every rank makes it, since the hooks may hold collectives.
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(False) if is_fit else {}
    if hvd.rank() == 0:
        checkpoint.pop("state_dict", None)
        outcome.update(_driver_state(trainer), checkpoint=checkpoint)
        if is_fit or arguments["ckpt_path"]:
            outcome.update(weights=model.state_dict(), layers=snapshot.pack_changes(trainer))
    return cloudpickle.dumps(find("utilities.move_data_to_device")(outcome, "cpu"))


def _driver_state(trainer: Any) -> Dict[str, Any]:
    is_fit = trainer.state.fn == "fit"
    callbacks = [
        {name: getattr(callback, name) for name in _CALLBACK_FIELDS if hasattr(callback, name)}
        for callback in (trainer.checkpoint_callbacks if is_fit else [])
    ]
    paths = [each.get(f"{which}_model_path") for each in callbacks for which in ("best", "last")]
    return {
        "callbacks": callbacks,
        "files": _read(paths),
        "state": vars(trainer.state),
        "callback_metrics": trainer.callback_metrics,
        "logged_metrics": trainer.logged_metrics,
        "nested": trainer.state.fn == "predict" and trainer.predict_loop.num_dataloaders > 1,
    }


def _restore_on_driver(trainer: Any, state: Dict[str, Any]) -> None:
    for name, contents in state["files"].items():
        if _read([name]).get(name) != contents:
            draft = Path(f"{name}.part")
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(contents)
            draft.replace(name)
    for callback, fields in zip(trainer.checkpoint_callbacks, state["callbacks"]):
        vars(callback).update(fields)
    vars(trainer.state).update(state["state"])
    trainer.callback_metrics.update(state["callback_metrics"])
    trainer.logged_metrics.update(state["logged_metrics"])
    if "weights" in state:
        new_layers.restore(state["layers"], state["weights"], trainer)
