"""What a trainer knows of the job. Every ``import torch`` loads this file."""

import os
import sys

# PyTorch's switch for entry points. It also turns off the wrapping of accelerate and Lightning.
SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"
# hvdrun's variables, for a fixed job and for an elastic one.
_SET_BY_HVDRUN = ("_HVD_TF_MARK", "_HVD_TF_DRIVER")
# subprocesses.VARIABLE, which cannot be imported without loading the core.
_SET_BY_A_RANK = "_HVD_TF_RANK"
ACCELERATE = "accelerate.state"
# The modules in which Lightning picks a strategy, and their classes. Two packages hold each.
LIGHTNING_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
}


def is_rank_of_hvdrun() -> bool:
    """A torchrun inside hvdrun tells the trainers about its own job."""
    return any(map(os.environ.get, _SET_BY_HVDRUN)) and "TORCHELASTIC_RUN_ID" not in os.environ


def is_in_or_below_our_job() -> bool:
    """Whether the variables alone show that the job uses hvd_tf."""
    return is_rank_of_hvdrun() or _SET_BY_A_RANK in os.environ


def has_accelerate_started_alone() -> bool:
    """Whether Hugging Face's accelerate has settled on one process. It looks only once."""
    module = sys.modules.get(ACCELERATE)
    return module is not None and module.PartialState._shared_state.get("num_processes") == 1
