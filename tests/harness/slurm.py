"""A real Slurm cluster of two nodes, inside network namespaces that reach nothing else."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

from harness.hosts import SUBNET, Hosts
from harness.launch import Launch

NODES = ["node08", "node09"]  # Slurm's names, which differ from the host names
# --wait would look for the end only every few seconds, so tests ask squeue.
SBATCH = ["sbatch", "--quiet", "--output={output}", "--open-mode=append"]
_SETTINGS = f"""
ClusterName=test
SlurmctldHost=alpha({SUBNET}.1)
SlurmUser=root
AuthInfo=socket={{folder}}/munge.socket,cred_expire=5
StateSaveLocation={{folder}}/state
SlurmdSpoolDir={{folder}}/%n
SlurmctldPidFile={{folder}}/controller.pid
SlurmdPidFile={{folder}}/%n.pid
TmpFS={{folder}}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
KillWait=5
NodeName=node08 NodeHostname=alpha NodeAddr={SUBNET}.1 CPUs=2
NodeName=node09 NodeHostname=beta NodeAddr={SUBNET}.2 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        self.daemons = []
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def on(self, host, *command):
        return [str(self.hosts.agent), host, "exec", *(shlex.quote(str(w)) for w in command)]

    def ask(self, *command):
        """Runs one of Slurm's quick commands, and returns its output."""
        options = dict(env={**os.environ, **self.env}, capture_output=True, text=True, timeout=60)
        return subprocess.run(self.on("alpha", *command), **options).stdout.strip()

    def release(self, job):
        """Starts a requeued job. Slurm would hold it until its old credentials had expired."""
        time.sleep(2)  # slurmd refuses credentials from the second in which it revoked the old ones
        self.ask("scontrol", "update", f"JobId={job}", "StartTime=now")

    def log(self):
        return (self.folder / "log").read_text()[-2000:]

    def is_idle(self):
        return not self.ask("squeue", "--noheader")

    def wait_until(self, condition, timeout=60, job=None):
        deadline = time.monotonic() + timeout
        while not condition():
            assert all(daemon.poll() is None for daemon in self.daemons), self.log()
            assert time.monotonic() < deadline, f"{job and job.output}\n{self.log()}"
            time.sleep(0.1)


class Command(Launch):
    """srun, salloc or sbatch on the first node. A job's output file may be `{output}`."""

    def __init__(self, slurm, *command, env=None):
        network = dict(UCX_TLS="tcp,self", UCX_NET_DEVICES="eth0", OMPI_MCA_pml="ob1")
        network.update(OMPI_MCA_btl="self,vader,tcp", OMPI_MCA_btl_tcp_if_include="eth0")
        super().__init__(1, command, {**slurm.env, **network, **(env or {})}, (), slurm.folder)
        self._slurm = slurm

    def _command(self, folder):
        self._env["TMPDIR"] = str(folder)
        words = [word.replace("{output}", str(folder / "output")) for word in self._program]
        return self._slurm.on("alpha", *words)

    def has_ended(self):
        """sbatch returns at once, so the queue must be empty as well."""
        return self.process.poll() is not None and self._slurm.is_idle()

    def wait(self, timeout=120):
        self._slurm.wait_until(self.has_ended, timeout, self)
        return super().wait(timeout)

    def _kill(self):
        self._slurm.ask("scancel", "--user=root")
        super()._kill()
        self._slurm.wait_until(self._slurm.is_idle)


@contextlib.contextmanager
def running():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        slurm = Slurm(stack.enter_context(Hosts(2, folder)), folder)
        (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
        # No cgroup is used, but slurmd would look for them, and the namespaces have none mounted.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        log = stack.enter_context(open(folder / "log", "wb"))

        def start(host, *command):
            env = {**os.environ, **slurm.env}
            options = dict(env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            daemon = subprocess.Popen(slurm.on(host, *command), **options)
            slurm.daemons.append(daemon)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.kill)

        files = dict(socket="munge.socket", key_file="key", pid_file="munge.pid", seed_file="seed")
        paths = [f"--{flag.replace('_', '-')}={folder / name}" for flag, name in files.items()]
        start("alpha", "munged", "--foreground", "--force", *paths)
        slurm.wait_until((folder / "munge.socket").exists)
        start("alpha", "slurmctld", "-D")
        slurm.wait_until(lambda: "is UP" in slurm.ask("scontrol", "ping"))
        for host, node in zip(slurm.hosts.names, NODES):
            (folder / node).mkdir()
            start(host, "slurmd", "-D", "-N", node)
        slurm.wait_until(lambda: slurm.ask("sinfo", "--noheader", "--format=%t %D") == "idle 2")
        yield slurm
