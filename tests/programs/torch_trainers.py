"""Scripts that only name the back end. Each trainer resumes on it, and must match a run on Gloo."""

import importlib
import os
import subprocess
import sys

import torch
import torch.distributed as dist

torch.manual_seed(0)
torch.set_num_threads(1)
ROWS = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(16, 3)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(3, 1))

    def forward(self, x, labels):
        return {"loss": (x @ self.weight - labels).square().mean()}


def compare_with_gloo(folder, ours, train_on_gloo):
    assert (dist.get_backend(), dist.get_world_size()) == ("hvd_tf", 2)
    rank = dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.testing.assert_close(ours, train_on_gloo())
    assert ours.all()
    print("matches Gloo\n", end="")


def names_it():
    usual, plugins = dist.init_process_group, dict(dist.Backend._plugins)
    assert not plugins and "mpi4py" not in sys.modules and "hvd_tf._core" not in sys.modules
    assert usual.__module__ == dist.distributed_c10d.__name__
    os.environ["LOCAL_RANK"] = "7"  # of an outer job
    dist.init_process_group("hvd_tf")
    total = torch.tensor(1)
    dist.all_reduce(total)
    place = [os.environ[x] for x in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    print(f"sum {total} at {' '.join(place)}\n", end="")


def hugging_face(folder):
    """Under hvdrun, with no word of the back end."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    sizes = dict(vocab_size=11, n_positions=6, n_embd=8, n_layer=1, n_head=1)
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(11, (16, 6))]

    def train(name, resume=None):
        options = dict(max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=0.1)
        arguments = TrainingArguments(f"{folder}/{name}", report_to=[], adam_epsilon=0.1, **options)
        assert arguments.world_size == 2
        torch.manual_seed(0)
        trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
        trainer.train(resume)
        return trainer.model.transformer.ln_f.bias  # it starts as zeros

    whole, resumed = train("whole"), train("resumed", f"{folder}/whole/checkpoint-2")
    torch.testing.assert_close(resumed, whole)
    compare_with_gloo(folder, resumed, lambda: train("gloo"))


def accelerate_after_init():
    from accelerate import Accelerator, PartialState

    import hvd_tf.torch as hvd

    hvd.init()
    try:
        Accelerator()
    except RuntimeError as error:
        print(f"{error}\n", end="")
    dist.init_process_group("hvd_tf")
    dist.destroy_process_group()
    assert PartialState(backend="hvd_tf").num_processes == 2
    print(f"{Accelerator().reduce(torch.tensor(1), 'sum')} on {dist.get_backend()}\n", end="")


def accelerate_comes_first():
    from accelerate import PartialState

    PartialState()
    try:
        dist.init_process_group("hvd_tf")
    except RuntimeError as error:
        print(f"{error}\n", end="")


def accelerate_and_then_hvd_tf():
    """Under mpirun. Until the script imports something of ours, accelerate is left as it is."""
    from accelerate import Accelerator, PartialState

    assert not hasattr(PartialState.__init__, "__wrapped__")
    assert "mpi4py" not in sys.modules and "hvd_tf._core" not in sys.modules
    assert PartialState().num_processes == 1
    PartialState._reset_state()
    importlib.import_module("hvd_tf.torch")
    assert "mpi4py.MPI" not in sys.modules
    print(f"{Accelerator().reduce(torch.tensor(1), 'sum')} on {dist.get_backend()}\n", end="")


def accelerate_with_its_variables():
    """Under mpirun, the script has told accelerate about the job, as torchrun would."""
    from accelerate import PartialState

    import hvd_tf.torch as hvd

    hvd.init()
    os.environ.update(RANK=str(hvd.rank()), LOCAL_RANK=str(hvd.rank()), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29500")  # in a network of its own
    print(f"{PartialState(cpu=True).num_processes} on {dist.get_backend()}\n", end="")
    PartialState._reset_state()
    try:
        PartialState()
    except RuntimeError as error:
        print(f"{error}\n", end="")


def accelerate_alone_on_purpose():
    import hvd_tf.torch as hvd

    hvd.init()
    from accelerate import PartialState

    print(f"{PartialState().num_processes} of {hvd.size()}\n", end="")


def lightning(folder):
    import lightning as L
    from lightning.pytorch.strategies import DDPStrategy

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def train(backend, epochs, resume=None):
        strategy = DDPStrategy(process_group_backend=backend)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = L.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, **quiet
        )
        module = Module()
        trainer.fit(module, torch.utils.data.DataLoader(ROWS, 2), ckpt_path=resume)
        trainer.save_checkpoint(f"{folder}/{epochs}.ckpt")
        return module.model.weight

    train("hvd_tf", 1)
    compare_with_gloo(folder, train("hvd_tf", 2, f"{folder}/1.ckpt"), lambda: train("gloo", 2))


def refusal(action, *args, **options):
    try:
        action(*args, **options)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return "nothing was raised"


def check_trainer(package):
    class Module(package.LightningModule):
        def __init__(self, wrap=lambda optimizer: optimizer):
            super().__init__()
            self.model, self.wrap = Model(), wrap

        def training_step(self, batch):
            return self.model(**batch)

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"], batch_size=len(batch["x"]))

        def configure_optimizers(self):
            return self.wrap(torch.optim.SGD(self.parameters(), 0.1))

    def trainer(**options):
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        return package.Trainer(max_epochs=3, **dict.fromkeys(quiet, False), **options)

    def fit(module, rows=ROWS, **options):
        trainer(**options).fit(module, torch.utils.data.DataLoader(rows, len(rows)))
        return module.model.weight

    expected, batch = Model(), torch.utils.data.default_collate(ROWS)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(expected(**batch)["loss"], expected.weight)
        expected.weight.data -= 0.1 * gradient

    assert "each of the 2 ranks would train alone" in refusal(fit, Module())
    assert "divide the data by 4, but the job has 2" in refusal(trainer, devices=4)
    rank = int(os.environ["HOROVOD_RANK"])
    if rank == 0:
        torch.testing.assert_close(fit(Module(), devices=1), expected.weight)
        (scores,) = trainer().validate(Module(), torch.utils.data.DataLoader(ROWS, 16))
        torch.testing.assert_close(torch.tensor(scores["loss"]), batch["labels"].square().mean())
    strategy = package.strategies.DDPStrategy(process_group_backend="hvd_tf")
    together = fit(Module(), strategy=strategy, devices=2, num_nodes=1)  # as the error advises
    torch.testing.assert_close(together, expected.weight)
    dist.destroy_process_group()

    import hvd_tf.torch as hvd

    by_hand = fit(Module(hvd.DistributedOptimizer), ROWS[rank::2])
    torch.testing.assert_close(by_hand, expected.weight)


def defaults():
    """Under hvdrun. The first Trainer comes before any word of hvd_tf."""
    for name in "lightning.pytorch", "pytorch_lightning":
        check_trainer(importlib.import_module(name))
    for name in "lightning.fabric", "lightning_fabric":
        fabric = importlib.import_module(name).Fabric
        assert "each of the 2 ranks would train alone" in refusal(fabric)
        assert "divide the data by 4, but the job has 2" in refusal(fabric, devices=4)
        assert (fabric(devices=1).world_size, fabric(devices=2).world_size) == (1, 2)

    from accelerate import Accelerator

    accelerator = Accelerator()
    if accelerator.process_index == 1:
        subprocess.run([sys.executable, __file__, "is_no_rank"], check=True, timeout=200)
    print(f"{accelerator.reduce(torch.tensor(1), 'sum')} ranks are right\n", end="")


def is_no_rank():
    from accelerate import Accelerator
    from lightning.fabric import Fabric

    assert Fabric().world_size == Accelerator().num_processes == Fabric().world_size == 1
    print(refusal(dist.init_process_group, "hvd_tf"))


def lightning_and_then_hvd_tf():
    """Under mpirun. Until the script imports something of ours, Lightning is left as it is."""
    from lightning.fabric import Fabric

    assert Fabric().world_size == 1 and "hvd_tf._core" not in sys.modules
    importlib.import_module("hvd_tf.torch")
    print(f"{refusal(Fabric)}\n", end="")


def has_a_subprocess():
    """Under torchrun."""
    dist.init_process_group("hvd_tf")
    if dist.get_rank() == 0:
        subprocess.run([sys.executable, __file__, "joins"], check=True, timeout=200)
    dist.barrier()


def joins():
    import hvd_tf.torch as hvd

    print(refusal(hvd.init), refusal(dist.init_process_group, "hvd_tf"))


def starts_mpi_alone():
    """Lightning is left alone when its strategy names another back end."""
    from lightning.fabric import Fabric, strategies

    for backend in "hvd_tf", "gloo":
        Fabric(accelerator="cpu", strategy=strategies.DDPStrategy(process_group_backend=backend))
        assert ("mpi4py.MPI" in sys.modules) == (backend == "gloo")
    try:
        dist.init_process_group("hvd_tf", store=dist.HashStore(), rank=0, world_size=2)
    except RuntimeError as error:
        print(error)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
