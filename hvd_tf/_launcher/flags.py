"""``horovodrun``'s flags, and the config file that can stand for some of them."""

import argparse
from typing import Any, Dict, Iterator, Optional, Tuple

import yaml

import hvd_tf
from hvd_tf._launcher import hosts

# Flags that only tuned Horovod, each with its type, or None for a switch with a --no- form.
TUNING = {
    "fusion-threshold-mb": float,
    "cycle-time-ms": float,
    "cache-capacity": int,
    "hierarchical-allreduce": None,
    "hierarchical-allgather": None,
    "torus-allreduce": None,
    "autotune": None,
    "autotune-log-file": str,
    "autotune-warmup-samples": int,
    "autotune-steps-per-sample": int,
    "autotune-bayes-opt-max-samples": int,
    "autotune-gaussian-process-noise": float,
    "mpi-threads-disable": None,
    "num-nccl-streams": int,
    "thread-affinity": int,
}
IGNORED = [*TUNING, "gloo", "jsrun", "disable-cache", "log-level", "log-with-timestamp"]
# These mean nothing unless --min-np or --host-discovery-script is given.
ELASTIC = ["max-np", "slots-per-host", "elastic-timeout", "gloo-timeout-seconds", "reset-limit"]
ELASTIC += ["blacklist-cooldown-range"]
# These let the size change, or count resets, so they do not go with --max-restarts.
NOT_FOR_RESTARTS = ["min-np", "max-np", "reset-limit", "blacklist-cooldown-range"]
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}  # when they are in quotes
_LEVELS = ["TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"]
# The config file's sections, each with the prefix that turns its keys into the names of flags.
_SECTIONS = {
    "params": "",
    "library_options": "",
    "autotune": "autotune_",
    "timeline": "timeline_",
    "logging": "log_",
    "stall_check": "stall_check_",
}


def attribute(flag: str) -> str:
    return flag.replace("-", "_")


def parser(version: Optional[str]) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        prog="hvdrun",
        usage="hvdrun -np N [options] command [arguments]",
        description="Starts a job with the mpirun that belongs to mpi4py's library.",
        epilog="Horovod's tuning and logging flags are accepted, and do nothing.",
    )
    add = result.add_argument
    add("-v", "--version", action="version", version=version or hvd_tf.__version__)
    add("-cb", "--check-build", action="store_true", help="show what is available, and exit")
    add("-np", "--num-proc", type=int, metavar="N", help="how many processes; a scheduler can say")
    where = result.add_mutually_exclusive_group().add_argument
    where("-H", "--hosts", help="as node1:4,node2:4; by default, the allocation or this machine")
    where("-hostfile", "--hostfile", help="lines of host, host:2 or host slots=2")
    add("-p", "--ssh-port", type=int)
    add("-i", "--ssh-identity-file")
    add("--network-interfaces", "--network-interface", action="append", metavar="A,B")
    add("--start-timeout", type=float, metavar="S", help="for reaching the hosts; 30 by default")
    add("--output-filename", metavar="DIR", help="also write DIR/rank.N/stdout and stderr")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true")
    add("--timeline-filename", metavar="FILE", help="record a timeline")
    _add_switch(result, "timeline-mark-cycles", "mark each batch in it")
    _add_switch(result, "stall-check", "report ranks that keep others waiting; on by default")
    add("--stall-check-warning-time-seconds", type=float, metavar="S")
    add("--stall-check-shutdown-time-seconds", type=float, metavar="S")
    add("--mpi-args", default="", help="more arguments for mpirun")
    add("--binding-args", default="", help="likewise; by default, ranks are not bound")
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")
    add("--config-file", metavar="YAML")
    add("--verbose", action="store_true", help="print the mpirun command")
    add("--max-restarts", type=int, metavar="N", help="how often a lost worker is started again")
    _add_elastic(result)
    _add_hidden(result)
    add("command", nargs=argparse.REMAINDER)
    return result


def _add_elastic(to: argparse.ArgumentParser) -> None:
    add = to.add_argument_group(
        "elastic training", "Either of the first two asks for it."
    ).add_argument
    add(
        "--min-np", "--min-num-proc", type=int, metavar="N", help="with fewer, wait; by default -np"
    )
    add("--host-discovery-script", metavar="COMMAND", help="prints the hosts, as in a hostfile")
    add("--max-np", "--max-num-proc", type=int, metavar="N", help="by default, every slot is used")
    add("--slots-per-host", type=int, metavar="N", help="for the script's lines without a count")
    add("--elastic-timeout", type=float, metavar="S", help="to wait for workers; 600 by default")
    add("--gloo-timeout-seconds", type=float, metavar="S", help="before a silent worker is dropped")
    add("--reset-limit", type=int, metavar="N", help="how many resets are allowed")
    add(
        "--blacklist-cooldown-range",
        type=float,
        nargs=2,
        metavar=("MIN", "MAX"),
        help="how long a failed worker's slot stays empty",
    )


def _add_switch(to: argparse.ArgumentParser, flag: str, help: str = argparse.SUPPRESS) -> None:
    to.add_argument(f"--{flag}", action="store_const", const=True, help=help)
    negative = help if help == argparse.SUPPRESS else None
    to.add_argument(
        f"--no-{flag}", dest=attribute(flag), action="store_const", const=False, help=negative
    )


def _add_hidden(to: argparse.ArgumentParser) -> None:
    hidden: Dict[str, Any] = dict(help=argparse.SUPPRESS, default=None)
    for flag, kind in TUNING.items():
        _add_switch(to, flag) if kind is None else to.add_argument(f"--{flag}", type=kind, **hidden)
    method = to.add_mutually_exclusive_group()
    for flag in ("--gloo", "--mpi", "--jsrun"):
        method.add_argument(flag, action="store_true", **hidden)
    to.add_argument("--disable-cache", action="store_true", **hidden)
    to.add_argument("--log-level", type=str.upper, choices=_LEVELS, **hidden)
    spellings = ["--log-with-timestamp", "--log-without-timestamp", "--log-hide-timestamp"]
    to.add_argument(*spellings, "--no-log-hide-timestamp", action="store_true", **hidden)


def apply_config(arguments: argparse.Namespace, path: str) -> None:
    """Fills in what the command line left out. Unknown keys are ignored, as in Horovod."""
    try:
        config = yaml.safe_load(hosts.read_text(path, "config file"))
    except yaml.YAMLError as error:
        raise ValueError(f"The config file {path!r} is not YAML: {error}") from None
    for name, value in _settings(_mapping(config, path), path):
        if getattr(arguments, name, True) is None:
            setattr(arguments, name, value)


def _mapping(value: Any, where: str) -> Dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{where} must hold lines of `key: value`, not {value!r:.200}.")
    return {attribute(str(key).lower()): item for key, item in (value or {}).items()}


def _settings(config: Dict[str, Any], path: str) -> Iterator[Tuple[str, Any]]:
    controller = str(config.get("controller") or "mpi").lower()
    if controller not in ("mpi", "gloo"):
        raise ValueError(f"{path}: controller must be mpi or gloo, not {controller!r}.")
    yield controller, True
    for section, prefix in _SECTIONS.items():
        for key, value in _mapping(config.get(section), f"{path}: {section}").items():
            name = section if key == "enabled" else prefix + key
            if isinstance(value, str) and name in ("stall_check", "timeline_mark_cycles"):
                value = _TRUTHS.get(value.strip().lower(), value)
            if name == "stall_check" and not isinstance(value, int):
                raise ValueError(
                    f"{path}: stall_check's enabled must be true or false, not {value!r}."
                )
            is_number = name.endswith("_seconds") and value is not None
            yield name, _number(value, f"{path}: {key}") if is_number else value


def _number(value: Any, where: str) -> float:
    """YAML gives text for a number in quotes, and for one such as 1e3."""
    try:
        return value if isinstance(value, (int, float)) else float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{where} must be a number, not {value!r}.") from None
