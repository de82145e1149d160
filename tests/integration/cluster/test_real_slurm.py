"""Tests launch/slurm.sh on a real Slurm. docs/slurm.md says what that needs."""

import os
import sys
from pathlib import Path

import pytest
from launcher import checked_steps
from project import CONFIG
from slurm_cluster import NODE_MB, running_slurm, until, why_unavailable

pytestmark = pytest.mark.usefixtures("project")
slow = pytest.mark.skipif(
    not os.environ.get("XDAPO_TEST_SLURM"), reason="waits on Slurm's clock: set XDAPO_TEST_SLURM=1"
)

SCRIPT = ["launch/slurm.sh", "tiny.py"]
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
# The first start waits between two steps, since a stop in the middle of one writes no checkpoint.
WAIT_AFTER_STEP_2 = """
import asyncio, os

async def wait(metrics):
    if metrics["step"] == 2 and not os.environ.get("SLURM_RESTART_COUNT"):
        await asyncio.sleep(300)

experiment = experiment.replace(callbacks=[wait])
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := why_unavailable():
        pytest.skip(reason)
    with running_slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.cancel_all()
    print(output())


@pytest.fixture
def launcher(monkeypatch):
    """Returns a function that puts a shell script in the place of Python."""

    def write(body):
        Path("python").write_text(f"#!/bin/sh\n{body}\n")
        Path("python").chmod(0o755)
        monkeypatch.setenv("PYTHON", str(Path("python").resolve()))

    return write


def waiting(on_term, once_requeued="exit 0"):
    """Returns a launcher's script that runs until it exits, or a file named `lost` exists."""
    return f"""
        [ "$SLURM_RESTART_COUNT" ] && {once_requeued}
        trap '{on_term}' TERM
        echo "node $NODE_RANK started"
        while [ ! -e lost ]; do sleep 0.1; done
    """


def output():
    return Path("job.out").read_text() if Path("job.out").exists() else ""


def warn(slurm, job):
    """Sends the time limit's warning now. Slurm itself looks at the clock only twice a minute."""
    slurm.run("scancel", "--batch", "--signal=USR1", job)


def outcome(slurm, job):
    fields = slurm.wait_for(job, *ENDED)
    return fields["JobState"], int(fields["Restarts"])


@slow
def test_a_run_on_two_nodes_is_warned_saved_requeued_and_finished(slurm, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    Path("tiny.py").write_text(CONFIG + WAIT_AFTER_STEP_2)
    overrides = ["schedule=disaggregated", "steps=4", "evaluator=none"]
    job = slurm.submit("--nodes=2", "--time=60", *SCRIPT, *overrides)
    until(lambda: "step 2/" in output(), 240)
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # so the warning is due
    until(lambda: "requeueing" in output())
    slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    assert "stopped by a signal" in output()
    assert [path.name for path in Path("runs/tiny/checkpoints").iterdir()] == ["step-2"]
    assert not Path("runs/tiny/hf/stopped").exists()

    assert outcome(slurm, job) == ("COMPLETED", 1)
    assert "checkpoints/step-2" in output() and "replayed" not in output()
    assert [row["step"] for row in checked_steps()] == [1, 2, 3, 4]
    assert Path("runs/tiny/hf/final/config.json").exists()


@pytest.mark.parametrize(("flags", "node_mb"), [([], NODE_MB), (["--mem=1000"], 1000)])
def test_a_job_and_its_step_get_all_memory_or_what_the_user_asks(flags, node_mb, slurm, launcher):
    launcher(waiting("exit 75"))
    job = slurm.submit("--nodes=2", *flags, *SCRIPT)
    until(lambda: "node 1 started" in output())
    assert f"mem={2 * node_mb}M" in slurm.show(job)["TRES"]
    assert f"mem={node_mb}M" in slurm.run("scontrol", "show", "step", f"{job}.0")


def test_a_warning_stops_the_launcher_alone_and_the_job_starts_again(slurm, launcher):
    launcher(waiting('sleep 0.5; echo "node $NODE_RANK stopped"; exit 75'))
    job = slurm.submit("--nodes=2", "--time=60", *SCRIPT)
    until(lambda: output().count("started") == 2)
    warn(slurm, job)
    assert outcome(slurm, job) == ("COMPLETED", 1)
    assert "node 1 stopped" not in output().partition("requeueing")[0]
    assert "node 0 stopped" in output()
    assert 3400 < int(output().split("the run has ")[1].split()[0]) <= 3540


def test_a_save_that_hangs_is_killed_and_the_job_is_requeued(slurm, launcher):
    launcher(waiting(on_term=""))
    # This partition lets a job overrun, so a busy machine cannot lose the race for 6 seconds.
    job = slurm.submit("--partition=lenient", "--time=60", *SCRIPT)
    until(lambda: "started" in output())
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+6")
    warn(slurm, job)
    until(lambda: slurm.show(job)["Restarts"] == "1", within_s=30)
    assert "killing the launcher" in output()


@pytest.mark.parametrize(("status", "state"), [(0, "COMPLETED"), (1, "FAILED")])
def test_a_run_that_finishes_or_fails_after_the_warning_ends_the_job(
    status, state, slurm, launcher
):
    launcher(waiting(f"exit {status}"))
    job = slurm.submit("--time=60", *SCRIPT)
    until(lambda: "started" in output())
    warn(slurm, job)
    assert outcome(slurm, job) == (state, 0)


@slow
def test_a_task_of_an_array_requeues_itself_alone(slurm, launcher):
    launcher(waiting("exit 75"))
    job = slurm.submit("--array=0-1", "--time=60", *SCRIPT)
    until(lambda: output().count("started") == 2)
    warn(slurm, f"{job}_1")  # the last task has the array's own id
    assert outcome(slurm, f"{job}_1") == ("COMPLETED", 1)
    other = slurm.show(f"{job}_0")
    assert (other["JobState"], other["Restarts"]) == ("RUNNING", "0")


@slow
def test_a_launcher_that_does_not_stop_is_requeued_before_the_limit(slurm, launcher):
    launcher(waiting(on_term=""))
    job = slurm.submit("--time=1", "--signal=B:USR1@30", *SCRIPT)
    assert outcome(slurm, job) == ("COMPLETED", 1)
    assert "killing the launcher" in output()
    assert "TIME LIMIT" not in output()


@slow
def test_a_time_limit_that_is_all_warning_requeues_only_once(slurm, launcher):
    launcher(waiting("exit 75", once_requeued="true"))
    job = slurm.submit("--time=5", *SCRIPT)
    assert outcome(slurm, job) == ("FAILED", 1)
    assert "raise --time" in output()


@pytest.mark.parametrize("is_warned", [False, True])
def test_a_cancelled_job_stays_cancelled(is_warned, slurm, launcher):
    launcher(waiting('trap "exit 75" TERM' if is_warned else "exit 75"))
    job = slurm.submit("--time=60", *SCRIPT)
    until(lambda: "started" in output())
    if is_warned:
        warn(slurm, job)
        until(lambda: "time limit is near" in output())
    slurm.run("scancel", job)
    assert outcome(slurm, job) == ("CANCELLED", 0)


@slow
def test_a_job_that_may_not_requeue_says_how_to_resume(slurm, launcher):
    launcher(waiting("exit 75"))
    job = slurm.submit("--no-requeue", *SCRIPT)
    until(lambda: "started" in output())
    warn(slurm, job)
    assert outcome(slurm, job) == ("FAILED", 0)
    assert "submit the same command again" in output()


@slow
@pytest.mark.parametrize("partition", ["usual", "graceful"])
def test_a_preempted_job_starts_again_and_a_later_failure_ends_it(partition, slurm, launcher):
    # A grace time begins by ending the other nodes, and a run that loses a rank fails.
    launcher(waiting("touch lost", once_requeued="exit 1") + "exit 1")
    job = slurm.submit("--nodes=2", f"--partition={partition}", *SCRIPT)
    until(lambda: output().count("started") == 2)
    slurm.submit("--nodes=2", "--partition=urgent", "--wrap=true")
    assert outcome(slurm, job) == ("FAILED", 1)
