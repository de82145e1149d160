"""A math judger whose worker process serves all the tests of a file."""

import pytest_asyncio

from xdapo import config as c
from xdapo.judge.judgers import build_judger


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def judger():
    judger = build_judger(c.MathJudger(workers=1, timeout_s=60))
    yield judger
    await judger.close()
