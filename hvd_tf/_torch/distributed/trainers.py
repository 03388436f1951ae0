"""What a trainer knows of the job. Every ``import torch`` loads this file."""

import os
import sys

# PyTorch's switch for entry points. It also turns off the wrapping of accelerate.
SWITCH = "TORCH_DEVICE_BACKEND_AUTOLOAD"
# hvdrun's variables, for a fixed job and for an elastic one.
_SET_BY_HVDRUN = ("_HVD_TF_MARK", "_HVD_TF_DRIVER")
ACCELERATE = "accelerate.state"


def is_rank_of_hvdrun() -> bool:
    """A torchrun inside hvdrun tells the trainers about its own job."""
    return any(map(os.environ.get, _SET_BY_HVDRUN)) and "TORCHELASTIC_RUN_ID" not in os.environ


def has_accelerate_started_alone() -> bool:
    """Whether Hugging Face's accelerate has settled on one process. It looks only once."""
    module = sys.modules.get(ACCELERATE)
    return module is not None and module.PartialState._shared_state.get("num_processes") == 1
