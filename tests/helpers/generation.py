"""Makes requests for an engine, runs them, and compares their log-probs with a plain pass."""

import numpy as np
from tiny import VOCABULARY, ids, make_tokenizer, own_logprobs

from xdapo.engine.job import Job
from xdapo.engine.protocol import Request, SamplingParams

TOKENIZER = make_tokenizer()
PROMPT = [5, 6, 7, 8]


def request(prompt=PROMPT, response=(), seed=0, group=0, max_tokens=12, **sampling):
    return Request(ids(prompt), ids(response), SamplingParams(max_tokens, **sampling), seed, group)


def run(scheduler, requests, every=0):
    """With `every`, a group arrives every so many steps, among those that are running."""
    jobs = [Job(item) for item in requests]
    for step in range(10_000):
        arrivals = [job for job in jobs if job.request.group * every == step]
        if all(job.finish for job in jobs):
            return jobs
        if arrivals or any(not j.finish and j.request.group * every < step for j in jobs):
            scheduler.step(arrivals)
    raise AssertionError("the scheduler never finished")


def mixed_requests():
    """Unequal prompts and limits, resumed siblings, and cold siblings that fork late."""
    rng = np.random.default_rng(0)
    requests = []
    for group in range(4):
        prompt = [9, 9, *rng.integers(VOCABULARY, size=3 * group + 1)]
        for sibling in range(4):
            response = rng.integers(VOCABULARY, size=sibling * (group % 2))
            options = {"temperature": (1.0, 0.6, 0.15, 0.15)[group], "max_tokens": 5 + 4 * sibling}
            requests.append(request(prompt, response, 10 * group + sibling, group, **options))
    return requests


def gaps(pristine, jobs):
    return np.concatenate(
        [
            job.logprobs
            - own_logprobs(
                pristine,
                [*job.request.prompt, *job.request.response],
                job.ids,
                job.request.sampling.temperature,
            )
            for job in jobs
        ]
    )
