"""How often the probe after a weight sync stops a healthy engine, and how often a faulty one.

    python benchmarks/sync_probe.py [--quantization int8]

The embedded engine generates in bf16. transformers' eager attention scores, so that the two sides
have different kernels, as on a GPU. The same responses are judged one at a time, and in sevens.
"""

import argparse
import json

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from xdapo import config as c
from xdapo.cluster.sync_probe import PROMPTS, gap_tolerance, median_gap, probe_requests
from xdapo.engine.embedded.backend import EmbeddedBackend
from xdapo.engine.job import Job

DTYPE, MAX_LENGTH, BATCH = torch.bfloat16, 24, 64


def stale_tied_head(model):
    """The head keeps random values, as in an engine that never read a checkpoint."""
    model.lm_head.weight = torch.nn.Parameter(0.02 * torch.randn_like(model.lm_head.weight))


def two_mlps_swapped(model):
    first, second = model.model.layers[3], model.model.layers[11]
    first.mlp, second.mlp = second.mlp, first.mlp


@torch.no_grad()
def differences(args, temperature, fault, probes):
    """Returns the engine's log-probs less the trainer's: [responses, tokens]."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPE)
    trainer = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=DTYPE, attn_implementation="eager"
    )
    if fault:
        fault(model)
    config = c.Embedded(quantization=args.quantization, max_requests=BATCH)
    scheduler = EmbeddedBackend(model, config, MAX_LENGTH, str).scheduler
    requests = probe_requests(model.config.vocab_size, MAX_LENGTH, temperature, probes * PROMPTS)
    jobs = [Job(request) for request in requests]
    scheduler.step(jobs)
    while not all(job.finish for job in jobs):
        scheduler.step([])
    count, expected = len(jobs[0].ids), []
    for ids in torch.tensor([[*job.request.prompt, *job.ids] for job in jobs]).split(BATCH):
        logits = trainer(ids[:, :-1], logits_to_keep=count).logits.float() / temperature
        expected.append(logits.log_softmax(-1).gather(2, ids[:, -count:, None])[..., 0])
    return np.array([job.logprobs for job in jobs]) - torch.cat(expected).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--probes", type=int, default=100, help="and a fifth as many for a fault")
    args = parser.parse_args()
    tolerance = gap_tolerance(DTYPE, args.quantization is not None)
    cases = [(1.0, None), (0.3, None), (1.0, stale_tied_head), (1.0, two_mlps_swapped)]
    for temperature, fault in cases:
        probes = max(args.probes // 5, 1) if fault else args.probes
        rows = differences(args, temperature, fault, probes)
        result = {"fault": fault and fault.__name__, "temperature": temperature}
        for name, size in (("one_response", 1), ("median", PROMPTS)):
            gaps = [median_gap(probe) for probe in rows.reshape(-1, size, rows.shape[1])]
            result[name] = {
                "stopped": f"{sum(gap >= tolerance for gap in gaps)} of {len(gaps)}",
                "gaps": [round(min(gaps), 2), round(max(gaps), 2)],
            }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
