"""Tests the launch scripts with stand-ins for Slurm and Python, and what a stop exports."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from launcher import launch
from paths import ROOT
from project import CONFIG, train
from slurm_cluster import until

pytestmark = pytest.mark.usefixtures("project")

SLEEP = shutil.which("sleep")
NO_EXPORT = "checkpoint.export_on_stop=false"
REQUEUE = "requeue Incomplete 42"


def stand_in(path, body=""):
    """Writes a command that notes its arguments, and then runs `body`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\necho "$@" >> {path.name}.calls\n{body}\n')
    path.chmod(0o755)


def calls(name):
    path = Path(f"{name}.calls")
    return path.read_text().splitlines() if path.exists() else []


@contextmanager
def job(*overrides, on_term="exit 75", left_s=600, preempted_at="N/A", scontrol="", **environment):
    """Yields slurm.sh once its launcher runs. With `left_s=None`, squeue fails."""
    running = f"echo started at $XDAPO_HEAD >&2; while [ ! -e finish ]; do {SLEEP} 0.05; done"
    stand_in("bin/python", f"trap '{on_term}' TERM; {running}; exit $(cat finish)")
    end = int(time.time()) + (left_s or 0)
    times = f'case "$*" in *EndTime) echo "{end}  ";; *PreemptTime) echo {preempted_at};; esac'
    stand_in("bin/squeue", times if left_s else "exit 1")
    stand_in("bin/scontrol", scontrol)
    stand_in("bin/sleep", f"exec {SLEEP} 0.05")
    stand_in("bin/srun")
    usual = {
        "PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}",
        "PYTHON": "python",
        "SLURM_SUBMIT_DIR": str(ROOT),
        "SLURM_JOB_ID": "42",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURMD_NODENAME": "first",
    }
    with launch([ROOT / "launch/slurm.sh", "tiny.py", *overrides], **usual | environment) as run:
        try:
            run.wait_for("started")
            yield run
        finally:
            end_launcher(0)


def end_launcher(status):
    Path("finishing").write_text(str(status))
    Path("finishing").rename("finish")


def warn(run):
    run.process.send_signal(signal.SIGUSR1)
    return run.finish()


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("steps=2", f"steps=2 {NO_EXPORT}"),
        ("checkpoint.export_on_stop=true", "checkpoint.export_on_stop=true"),
    ],
)
def test_a_job_skips_the_export_unless_the_user_asks_for_it(given, passed):
    with job(given):
        assert calls("python") == [f"-m xdapo.launch tiny.py resources.nodes=1 {passed}"]


def test_the_first_node_is_the_head_and_srun_starts_the_others():
    with job(SLURM_JOB_ID="10042", SLURM_JOB_NUM_NODES="3", SLURM_CPUS_ON_NODE="8") as run:
        [step] = until(lambda: calls("srun"), within_s=20)
    assert "started at first:20042" in run.output
    assert "resources.nodes=3" in calls("python")[0]
    assert step.startswith("--nodes=2 --ntasks=2 --exclude=first --cpus-per-task=8 ")


@pytest.mark.parametrize("status", [0, 1, 2, 75, 137])
def test_with_no_warning_a_job_ends_as_its_launcher_does(status):
    with job() as run:
        end_launcher(status)
        assert run.finish() == status
    assert calls("scontrol") == []


@pytest.mark.parametrize("status", [0, 1, 2])
def test_a_run_that_finishes_or_fails_after_the_warning_is_not_requeued(status):
    with job(on_term=f"exit {status}") as run:
        assert warn(run) == status
    assert calls("scontrol") == []


@pytest.mark.parametrize(("status", "requeues"), [(0, []), (1, [REQUEUE])])
def test_a_preempted_run_is_requeued_unless_it_has_finished(status, requeues):
    with job(preempted_at=int(time.time())) as run:
        end_launcher(status)
        assert run.finish() == status
    assert calls("scontrol") == requeues


# A launcher that is still importing has no handler, so the signal kills it.
@pytest.mark.parametrize(("on_term", "status"), [("exit 75", 75), ("-", 143)])
def test_a_run_that_the_warning_stops_is_requeued(on_term, status):
    with job(on_term=on_term) as run:
        assert warn(run) == status
    assert calls("scontrol") == [REQUEUE]
    assert "killing" not in run.output


@pytest.mark.parametrize(("left_s", "allowed_s"), [(1800, 1740), (100, 50), (None, 480)])
def test_the_deadline_follows_the_time_that_slurm_says_is_left(left_s, allowed_s):
    with job(left_s=left_s) as run:
        assert warn(run) == 75
    said = int(run.output.split("the run has ")[1].split()[0])
    assert allowed_s - 20 < said <= allowed_s


def test_a_launcher_that_does_not_stop_is_killed_and_requeued():
    with job(on_term=":", left_s=6) as run:
        assert warn(run) == 75
        assert run.survivors(within_s=5) == []
    assert "killing the launcher" in run.output
    assert calls("scontrol") == [REQUEUE]


def test_a_second_warning_does_not_cut_the_saving_short():
    with job(on_term="echo term >> launcher.calls; echo saving >&2") as run:
        run.process.send_signal(signal.SIGUSR1)
        run.wait_for("saving")
        run.process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        end_launcher(75)
        assert run.finish() == 75
    assert (calls("launcher"), calls("scontrol")) == (["term"], [REQUEUE])


def test_a_job_that_is_cancelled_while_it_saves_is_not_requeued():
    with job(on_term="echo saving >&2") as run:
        run.process.send_signal(signal.SIGUSR1)
        run.wait_for("saving")
        run.process.terminate()
        end_launcher(75)
        assert run.finish() == -signal.SIGTERM
    assert calls("scontrol") == []


@pytest.mark.parametrize(("failures", "tries"), [(1, 2), (9, 3)])
def test_a_failed_requeue_is_tried_again_and_then_reported(failures, tries):
    with job(scontrol=f"[ $(wc -l < scontrol.calls) -gt {failures} ]") as run:
        assert warn(run) == 75
    assert calls("scontrol") == [REQUEUE] * tries
    assert ("could not requeue" in run.output) == (failures >= tries)


@pytest.mark.parametrize(
    ("age_s", "preempted_at", "requeues"),
    [(0, "N/A", []), (3600, "N/A", [REQUEUE]), (0, "1700000000", [REQUEUE])],
)
def test_a_job_that_is_warned_as_it_starts_does_not_requeue_for_ever(age_s, preempted_at, requeues):
    # Bash's clock starts from the value of SECONDS.
    with job(preempted_at=preempted_at, SLURM_RESTART_COUNT="1", SECONDS=str(age_s)) as run:
        assert warn(run) == 75
    assert calls("scontrol") == requeues
    assert ("raise --time" in run.output) == (not requeues)


def test_a_task_of_an_array_requeues_itself_alone():
    with job(SLURM_ARRAY_JOB_ID="42", SLURM_ARRAY_TASK_ID="3") as run:
        assert warn(run) == 75
    assert calls("scontrol") == [f"{REQUEUE}_3"]
    assert "--jobs=42_3" in calls("squeue")[0]


def multinode(rank="0", **environment):
    """Runs a copy of multinode.sh, for which the current folder is the checkout."""
    Path("launch").mkdir()
    script = shutil.copy(ROOT / "launch/multinode.sh", "launch")
    environment |= {"HEAD": "first:1", "WORLD_SIZE": "2", "NODE_RANK": rank}
    return subprocess.run(
        [script, "tiny.py"], env=os.environ | environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("rank", ["0", "1"])
@pytest.mark.parametrize("python", ["", "{}/.venv/bin/ours", ".venv/bin/ours", "ours"])
def test_a_node_finds_the_programs_of_its_environment_first(python, rank):
    here = Path.cwd()
    stand_in("system/python", "cd /; command -v ninja")
    stand_in("system/ninja")
    stand_in(".venv/bin/ninja")
    for name in ("python", "ours"):
        Path(".venv/bin", name).symlink_to(here / "system/python")
    path = f"{here}/system:{os.environ['PATH']}"
    if python == "ours":
        path += f":{here}/.venv/bin"
    done = multinode(rank, PYTHON=python.format(here), PATH=path)
    assert done.stdout == f"{here}/.venv/bin/ninja\n", done.stderr


def test_a_node_without_its_python_says_so():
    done = multinode(PYTHON="no-such-python")
    assert done.returncode == 2
    assert "no Python at no-such-python" in done.stderr


# A callback runs between steps, where a stop can always write a checkpoint.
AFTER_STEP_2 = """
import asyncio, signal
from xdapo.errors import RunError

async def end(metrics):
    if metrics["step"] == 2:
        {}
        await asyncio.sleep(60)

experiment = experiment.replace(callbacks=[end], evaluator=None)
"""


@pytest.mark.parametrize(
    ("ending", "status", "is_exported"),
    [("signal.raise_signal(signal.SIGINT)", 75, False), ("raise RunError('no')", 1, True)],
)
def test_without_export_on_stop_only_a_failure_is_exported(ending, status, is_exported):
    Path("tiny.py").write_text(CONFIG + AFTER_STEP_2.format(ending))
    assert train(NO_EXPORT) == status
    assert [path.name for path in Path("runs/tiny/checkpoints").iterdir()] == ["step-2"]
    assert Path("runs/tiny/hf/stopped/config.json").exists() == is_exported
