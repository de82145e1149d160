"""A pool of math-verify processes. One that misses its deadline is killed and replaced."""

import asyncio
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from pathlib import Path

_WORKER = Path(__file__).with_name("symbolic_worker.py")
_START_S = 120


class SymbolicPool:
    def __init__(self, workers: int, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._turns = asyncio.Semaphore(workers)
        self._idle: list[Process] = []  # started only when an answer needs one

    async def equivalent(self, answer: str, gold: str) -> bool:
        async with self._turns:
            is_new = not self._idle
            process = await _spawn() if is_new else self._idle.pop()
            try:
                if is_new:
                    await _reply(process, _START_S)
                assert process.stdin
                process.stdin.write(json.dumps([answer, gold, self._timeout_s]).encode() + b"\n")
                equal = await _reply(process, self._timeout_s)
            except BaseException:
                await _end(process)
                raise
            self._idle.append(process)
            return equal

    async def close(self) -> None:
        while self._idle:
            await _end(self._idle.pop())


async def _spawn() -> Process:
    # In a session of its own, so that Ctrl-C reaches only the launcher.
    return await asyncio.create_subprocess_exec(
        sys.executable,
        "-P",
        _WORKER,
        stdin=PIPE,
        stdout=PIPE,
        stderr=DEVNULL,
        start_new_session=True,
    )


async def _reply(process: Process, limit_s: float) -> bool:
    assert process.stdout
    try:
        line = await asyncio.wait_for(process.stdout.readline(), limit_s)
    except TimeoutError:
        raise TimeoutError(f"math-verify gave no verdict in {limit_s:g} s") from None
    if not line:
        raise RuntimeError("the math-verify process died")
    return bool(json.loads(line))


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
