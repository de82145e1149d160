"""Runs a real Slurm in a network namespace and a temporary folder of its own."""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paths import ROOT

# A node's name is its address, since the job's script tells Ray to listen there.
NODES = ("127.0.0.2", "127.0.0.3")
NODE_MB = 4000
PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
CONFIG = f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={{folder}}/munge.socket,cred_expire=5
StateSaveLocation={{folder}}
SlurmctldPidFile={{folder}}/slurmctld.pid
SlurmdPidFile={{folder}}/slurmd-%n.pid
SlurmdSpoolDir={{folder}}/spool-%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=2 RealMemory={NODE_MB}
NodeName={NODES[0]} NodeHostname=localhost NodeAddr={NODES[0]} Port=6818
NodeName={NODES[1]} NodeHostname=localhost NodeAddr={NODES[1]} Port=6819
PartitionName=usual Nodes=ALL Default=YES
PartitionName=graceful Nodes=ALL GraceTime=20
PartitionName=lenient Nodes=ALL OverTimeLimit=10
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def why_unavailable():
    """Returns the reason why Slurm cannot run here, or None if it can."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"needs {', '.join(missing)}: docs/slurm.md lists the packages"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        return "needs root and a network namespace, since Slurm listens on every interface"
    return None


def until(condition, within_s=120):
    """Returns the first true result of `condition()`."""
    deadline = time.monotonic() + within_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {within_s} s"
        time.sleep(0.1)
    return result


class Slurm:
    """Runs Slurm's commands against the test's own cluster."""

    def __init__(self, folder, namespace):
        self.folder = folder
        self.enter = ["nsenter", f"--net={namespace}"]

    def environment(self):
        ours = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SBATCH_"))}
        return ours | {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def run(self, *command):
        done = subprocess.run(
            [*self.enter, *command],
            env=self.environment(),
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments):
        """Submits from the checkout a job that runs in the current folder, and returns its id."""
        here = [f"--chdir={Path.cwd()}", "--output=job.out"]
        return self.run("sbatch", "--parsable", "--exclusive", *here, *arguments)

    def show(self, job):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_for(self, job, *states):
        """Returns the job's fields, once it is in one of these states."""
        return until(lambda: (now := self.show(job))["JobState"] in states and now)

    def cancel_all(self):
        self.run("scancel", "--user=root")
        until(lambda: not self.run("squeue", "--noheader"))


@contextmanager
def _daemon(slurm, *command):
    with (slurm.folder / "daemons.log").open("a") as log:
        process = subprocess.Popen(
            [*slurm.enter, *command], env=slurm.environment(), stdout=log, stderr=log
        )
    try:
        yield
    finally:
        process.terminate()
        process.wait(timeout=60)


@contextmanager
def _network_namespace():
    """Yields the path of a new namespace, whose only interface is loopback."""
    # Slurm resolves no address while 127.0.0.1 is the only one.
    script = f"ip link set lo up && ip address add {NODES[0]}/8 dev lo && echo ready && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--net", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield f"/proc/{holder.pid}/ns/net"


@contextmanager
def running_slurm():
    """Yields a cluster of two nodes, both of which are this machine."""
    with ExitStack() as stack:
        # Not in pytest's folder, which can be too long a path for sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        slurm = Slurm(folder, stack.enter_context(_network_namespace()))
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        stack.enter_context(_daemon(slurm, "munged", "--foreground", f"--socket={socket}", *files))
        stack.callback(lambda: print((folder / "daemons.log").read_text()[-6000:]))
        until(socket.exists, 20)
        stack.enter_context(_daemon(slurm, "slurmctld", "-D"))
        for node in NODES:
            stack.enter_context(_daemon(slurm, "slurmd", "-D", "-N", node))
        idle = ("sinfo", "--noheader", "--partition=usual", "--format=%D %t")
        until(lambda: slurm.run(*idle) == "2 idle", 30)
        stack.callback(slurm.cancel_all)
        yield slurm
