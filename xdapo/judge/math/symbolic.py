"""A pool of math-verify processes. One that misses its deadline is killed and replaced."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path

_START_TIMEOUT_S = 120
_CHUNK_CHARACTERS = 1 << 18  # encoded between two turns of the event loop


class SymbolicPool:
    """Sends comparisons to at most `workers` processes of `symbolic_worker.py`."""

    def __init__(self, workers: int, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._slots = asyncio.Semaphore(workers)
        self._idle: list[Process] = []  # started only when an answer needs one

    async def judge(
        self, text: str, gold: str, extract: str | None = None, question: str = ""
    ) -> tuple[str, bool]:
        """Returns the answer, and whether it equals the gold without copying the question.

        `text` is a tidied answer or, with `extract`, a whole response. A comparison that takes too
        much time or memory raises TimeoutError or MemoryError.
        """
        async with self._slots:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await _start()
            try:
                async with asyncio.timeout(self._timeout_s):
                    for start in range(0, len(text), _CHUNK_CHARACTERS):
                        await _send(process, text[start : start + _CHUNK_CHARACTERS])
                    await _send(process, [gold, extract, question, self._timeout_s])
                    reply = await _receive(process)
                if reply is None:
                    raise MemoryError("math-verify ran out of the memory that it is allowed")
            except BaseException as error:
                await _kill(process)
                if isinstance(error, TimeoutError):
                    limit = f"{self._timeout_s:g} s (judger.timeout_s)"
                    raise TimeoutError(f"math-verify gave no verdict in {limit}") from None
                raise
            self._idle.append(process)
            return reply

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())


async def _start() -> Process:
    """Starts a worker, and waits until it says that it is ready."""
    paths = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONHASHSEED": "0",  # sympy's search follows the order of its sets
        "OPENBLAS_NUM_THREADS": "1",
    }
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "xdapo.judge.math.symbolic_worker"),
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        env={**os.environ, **settings},
        start_new_session=True,  # so that Ctrl-C reaches only the launcher
    )
    try:
        await asyncio.wait_for(_receive(process), _START_TIMEOUT_S)
    except BaseException as error:
        await _kill(process)
        if isinstance(error, Exception):
            advice = "`python -m xdapo.judge.math.symbolic_worker` shows why"
            raise RuntimeError(f"the math-verify process did not start; {advice}") from None
        raise
    return process


async def _send(process: Process, message: object) -> None:
    assert process.stdin
    process.stdin.write(json.dumps(message).encode() + b"\n")
    await process.stdin.drain()


async def _receive(process: Process) -> tuple[str, bool] | None:
    assert process.stdout
    if not (line := await process.stdout.readline()):
        raise RuntimeError("the math-verify process died")
    reply = json.loads(line)
    return None if reply is None else (reply[0], reply[1])


async def _kill(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
