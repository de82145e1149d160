"""Starts a real vLLM on a tiny model, gives it weights, and compares its log-probs."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from generation import request
from tiny import own_logprobs

from xdapo import config as c
from xdapo.engine.backend import EngineSetup
from xdapo.engine.job import Job
from xdapo.engine.vllm.backend import VllmBackend
from xdapo.model.source import find_model
from xdapo.model.weights import named_weights

SHAPE = {"hidden_size": 128, "initializer_range": 0.1}  # its kernels need heads of 32 or more
TEMPERATURE = 0.7
LONG_PROMPT = list(range(3, 280))  # several blocks of the prefix cache
ON_GPU = torch.cuda.is_available()


def load(engine, model, without=None):
    def source(_, device):
        return ((n, p.detach().to(device)) for n, p in named_weights(model).items() if n != without)

    return engine.load(source)


def run(engine, steps=None, **options):
    jobs = [Job(request(temperature=TEMPERATURE, **options))]
    engine.scheduler.step(jobs)
    while not jobs[0].finish and len(jobs[0].ids) != steps:
        engine.scheduler.step([])
    engine.scheduler.clear()
    return jobs[0]


def gap(model, job):
    whole = [*job.request.response, *job.ids]
    expected = own_logprobs(copy.deepcopy(model), job.request.prompt, whole, TEMPERATURE)
    return np.abs(expected[-len(job.ids) :] - job.logprobs).max()


@contextmanager
def own_engine(folder, dtype=torch.float32, records_routes=False, **fields):
    model, config = c.Model(path=folder), c.VLLM(max_requests=4, memory_fraction=0.2, **fields)
    setup = EngineSetup(model, config, dtype, ON_GPU, False, 320, True, records_routes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield VllmBackend(setup, find_model(model), "127.0.0.1")
