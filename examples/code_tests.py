"""Teaches a model to write Python functions that pass unit tests.

    python -m xdapo.launch examples/code_tests.py [key=value ...]

THIS IS NO SANDBOX. The model's code runs as you, with your files and your network, and can start a
daemon that outlives it. Train in a container or a virtual machine that you can afford to lose.

It needs Linux or macOS, and MODEL_PATH picks another model. The tasks are model-written.

To adapt it, give your own rows a `question` that asks for a function `solve`, and an `answer` that
is a JSON list of tests, each `[arguments, expected result]`. To use a sandbox, replace `run`.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil

from xdapo import Verdict
from xdapo import config as c

TIMEOUT_S = 5.0
MAX_OUTPUT_BYTES = 1_000_000
TASKS = {
    "the items of xs that are greater than {n}": lambda xs, n: [x for x in xs if x > n],
    "the items of xs, each multiplied by {n}": lambda xs, n: [x * n for x in xs],
    "the items of xs that are multiples of {n}": lambda xs, n: [x for x in xs if x % n == 0],
    "the sum of the items of xs that are less than {n}": lambda xs, n: sum(x for x in xs if x < n),
    "the first {n} items of xs": lambda xs, n: xs[:n],
}
INPUTS = [[], [7], [12, -3, 0, 12, 5], list(range(25, -5, -1))]

# The child gets the arguments but never the expected results, so it cannot pass by exiting early,
# by patching the comparison, or by returning an object that equals everything.
CHILD = """
import json, os, resource, signal, sys
signal.alarm(60)  # in case the launcher is killed before it can end this process
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
code, calls = json.load(sys.stdin)
results, sys.stdout = sys.stdout, open(os.devnull, "w")
scope = {"__name__": "solution"}
exec(code, scope)
for arguments in calls:
    try:
        line = json.dumps(scope["solve"](*arguments), sort_keys=True)
    except Exception:
        line = "error"
    print(line, file=results, flush=True)
"""


def run(code: str, calls: list[list]) -> list[str]:
    """Returns the JSON text of each call's result, up to the first crash or the timeout."""
    # These are files because a pipe stays open for as long as any grandchild holds it.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile("w+") as stdin,
        tempfile.TemporaryFile() as stdout,
    ):
        json.dump([code, calls], stdin)
        stdin.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", CHILD],
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={},  # yours may hold keys
            start_new_session=True,  # which makes it and its children one process group
        )
        try:
            child.wait(TIMEOUT_S)
        except subprocess.TimeoutExpired:
            for process in psutil.Process(child.pid).children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()  # it may have left the group
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        stdout.seek(0)
        return stdout.read(MAX_OUTPUT_BYTES).decode(errors="replace").splitlines()


def reward(response: str, answer: str) -> Verdict:
    """Returns 1 if the first code block passes every test, since a constant would pass some."""
    block = re.search(r"```(?:python|py)?\n(.*?)```", response, re.DOTALL)
    tests = json.loads(answer)
    results = run(block[1] if block else response, [arguments for arguments, _ in tests])
    expected = [json.dumps(result, sort_keys=True) for _, result in tests]
    passed = sum(a == b for a, b in zip(results, expected, strict=False)) / len(tests)
    return Verdict(float(passed == 1), correct=passed == 1, parts={"tests_passed": passed})


rows = [
    {
        "question": f"Write a Python function solve(xs) that returns {task.format(n=n)}.",
        "answer": json.dumps([[[xs], solution(xs, n)] for xs in INPUTS]),
    }
    for task, solution in TASKS.items()
    for n in range(2, 22)
]

experiment = c.Experiment(
    name="code_tests",
    steps=8,
    model=c.Model(path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=c.Data(
        train=rows, template="{problem} Reply with only a code block.", max_prompt_tokens=256
    ),
    # `run` times out long before the judger would: an endless loop is wrong, and is no error.
    # With more workers than cores, right code could miss that deadline.
    judger=c.FunctionJudger(function=reward, workers=2),
    filter=c.DynamicSampling(metric="reward", on_exhausted="train"),
    # Stopping at the closing fence keeps right code from being cut off in the prose after it.
    sampler=c.Sampler(prompts=4, samples=8, max_tokens=192, temperature=0.8, stop=["\n```\n"]),
    trainer=c.Trainer(lr=1e-5, pack_tokens=2048),
    evaluator=c.Evaluator(every=4),
)
