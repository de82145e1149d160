"""The checks of test_vllm.py that need Triton or torchvision: python check.py NAME FOLDER."""

import copy
import sys
from dataclasses import replace

import numpy as np
import torch
from experts import own_routes
from generation import request
from tiny import make_model, save_model, save_with_vision
from vllm_engine import LONG_PROMPT, SHAPE, TEMPERATURE, gap, load, own_engine, run

from xdapo.engine.job import Job


def routes(folder):
    """GLM's first layer has no experts. The second request finds its prompt in the cache."""
    shape, prompt = SHAPE | {"intermediate_size": 64}, LONG_PROMPT[:140]
    with own_engine(save_model(folder, "glm4_moe", **shape), records_routes=True) as engine:
        for seed in (1, 2):
            load(engine, model := make_model("glm4_moe", seed, **shape))
            for response, routes_from, steps in [((), 0, 3), ((), 0, 12), ((7, 8, 9), 142, 4)]:
                job = Job(
                    replace(
                        request(prompt, response, temperature=TEMPERATURE), routes_from=routes_from
                    )
                )
                engine.scheduler.step([job])
                while len(job.ids) < steps:
                    engine.scheduler.step([])
                engine.scheduler.clear()
                expected = own_routes(model, [*prompt, *response, *job.ids[:-1]])[routes_from:]
                assert np.array_equal(np.sort(job.generation(0).routes), np.sort(expected))
                assert gap(model, job) < 1e-3


def recurrent(folder):
    shape = SHAPE | {"head_dim": 64, "intermediate_size": 64}
    shape |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    with own_engine(save_with_vision(folder, **shape), torch.bfloat16) as engine:
        for seed in (1, 2):
            model, old = (make_model("qwen3_5_recurrent", n, **shape) for n in (seed, seed - 1))
            load(engine, copy.deepcopy(model).bfloat16())
            job = run(engine, prompt=LONG_PROMPT)
            assert gap(model, job) < 0.3 < 3 < gap(old, job), (gap(model, job), gap(old, job))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
