"""What xdapo's Python, and that of vLLM's front end, cost for each generated token.

    .venv-vllm/bin/python benchmarks/vllm_overhead.py [--release CHECKOUT] [--profile]

The real `ServingEngine`, `VllmScheduler`, jobs and cost recorder run on a real `LLMEngine`, whose
core is replaced by one that replays xdapo's docs in SmolLM2's tokens. Prompts have 200 tokens, and
routes have Qwen3-30B-A3B's shape. A figure is CPU time in microseconds, from the first request to
the last result, over the tokens generated. The core's own time is left out, as is that of freeing
its outputs. The cases take turns, each with nothing cached, and the medians are printed. With
`--release`, that checkout's jobs, serving loop and scheduler take turns with these.
"""

import argparse
import asyncio
import cProfile
import gc
import importlib.util
import json
import pstats
import sys
import tempfile
import time
from collections import Counter, defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from xdapo import config as c
from xdapo.engine.backend import EngineSetup
from xdapo.engine.protocol import Request, SamplingParams
from xdapo.engine.serving import ServingEngine
from xdapo.engine.vllm.backend import VllmBackend, VllmScheduler
from xdapo.model.routing import expert_blocks
from xdapo.model.source import find_model
from xdapo.utils.threads import WorkThread

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, SIBLINGS = 200, 16
LAYERS, EXPERTS, TOP_K = 48, 128, 8
# Many tokens could be the end of one: a line break, a space, or part of a character.
STOPS = ("</tool_call>", "\n```\n", "Observation: ", "</答案>")
CASES = {  # the stop strings, and whether to record routes
    "plain": ((), False),
    "stop_strings": (STOPS, False),
    "routing_replay": ((), True),
    "both": (STOPS, True),
}


class InstantCore:
    """Stands in for vLLM's core. Each step gives every request the next token of a text."""

    def __init__(self, text_ids, records_routes):
        self.text_ids, self.records_routes = text_ids, records_routes
        self.rng = np.random.default_rng(0)
        self.running = {}  # each request's remaining tokens, last first
        self.unrouted = {}  # the length of each prompt whose routes are yet to be returned

    def get_supported_tasks(self):
        return ("generate",)

    def add_request(self, request):
        count = request.sampling_params.max_tokens
        start = self.rng.integers(len(self.text_ids) - count)
        self.running[request.request_id] = self.text_ids[start : start + count][::-1]
        self.unrouted[request.request_id] = len(request.prompt_token_ids)

    def abort_requests(self, request_ids):
        for request_id in request_ids:
            self.running.pop(request_id, None)

    def get_output(self):
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
        from vllm.v1.outputs import LogprobsLists

        tokens = np.array([[left.pop()] for left in self.running.values()], np.int32)
        logprobs = LogprobsLists(tokens, -self.rng.random(tokens.shape, np.float32), tokens[:, 0])
        routes = np.ones((PROMPT_TOKENS, LAYERS, TOP_K), np.uint8)
        outputs = [
            EngineCoreOutput(
                request_id,
                tokens[row].tolist(),
                logprobs.slice_request(row, 1),
                finish_reason=None if left else FinishReason.LENGTH,
                routed_experts=(
                    routes[: self.unrouted.pop(request_id, 1)] if self.records_routes else None
                ),
            )
            for row, (request_id, left) in enumerate(self.running.items())
        ]
        self.running = {request_id: left for request_id, left in self.running.items() if left}
        self.outputs = outputs  # so that freeing them counts as the core's time, in its next step
        return EngineCoreOutputs(outputs=outputs)


class Clock:
    """Adds up the CPU time inside some methods, each without that of the others that it calls."""

    def __init__(self):
        self.seconds = Counter()

    def watch(self, name, holder, *methods):
        for method in methods:
            call = partial(getattr(type(holder), method), holder)
            setattr(holder, method, partial(self._time, name, call))

    def _time(self, name, call, *args, **kwargs):
        started = time.thread_time() - self.seconds.total()
        result = call(*args, **kwargs)
        self.seconds[name] += time.thread_time() - self.seconds.total() - started
        return result


def start_vllm(folder, max_length):
    """Returns an `LLMEngine` of a tiny model that is never run, and that model's source."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": max_length}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    model, on_gpu = c.Model(path=folder), torch.cuda.is_available()
    setup = EngineSetup(model, c.VLLM(), torch.bfloat16, on_gpu, False, max_length, False)
    source = find_model(model)
    return VllmBackend(setup, source, "127.0.0.1")._engine, source


def large_mixtures_blocks():
    sizes = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS}
    with torch.device("meta"):
        return expert_blocks(
            AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **sizes))
        )


def classes_of(checkout):
    """Returns the `ServingEngine` and `VllmScheduler` of another checkout, on its own jobs."""
    modules = []
    for name in ("job", "serving", "vllm/backend"):
        spec = importlib.util.spec_from_file_location(name, checkout / f"xdapo/engine/{name}.py")
        modules.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(modules[-1])
    job, serving, backend = modules
    serving.Job = job.Job
    return serving.ServingEngine, backend.VllmScheduler


def docs_as_ids(tokenizer):
    """Returns the tokens of the docs without the stop strings, so that the batch stays full."""
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    for stop in STOPS:
        text = text.replace(stop, stop[:-1] + "." + stop[-1])
    return tokenizer.encode(text, verbose=False)


async def measure(engine, source, text_ids, blocks, classes, case, requests, tokens, profiler=None):
    (stops, records_routes), (serving_class, scheduler_class) = CASES[case], classes
    engine.engine_core, clock = InstantCore(text_ids, records_routes), Clock()
    clock.watch("core", engine.engine_core, "add_request", "abort_requests", "get_output")
    clock.watch("vllm", engine, "add_request", "abort_request", "step")
    decode = partial(source.decode)  # a new function, for which no token's text is cached
    scheduler = scheduler_class(engine, decode, blocks if records_routes else {})
    if profiler:
        scheduler.step = partial(profiler.runcall, scheduler.step)
    thread = WorkThread("compute")
    serving = serving_class(scheduler, thread, stall_s=900)
    prompt = np.array(text_ids[:PROMPT_TOKENS], np.int32)
    routes_from = 0 if records_routes else None
    sampling = SamplingParams(tokens, stop_ids=source.stop_ids, stop_strings=stops)
    batch = [
        Request(prompt, prompt[:0], sampling, n, n // SIBLINGS, routes_from)
        for n in range(requests)
    ]
    gc.collect()
    started = time.process_time()
    results = await asyncio.gather(*map(serving.generate, batch))
    own = time.process_time() - started - clock.seconds.total()
    thread.close()
    if errors := {result.error for result in results if result.error}:
        raise RuntimeError(errors)
    generated = sum(len(result.ids) for result in results)
    return {"xdapo_us": own / generated * 1e6, "vllm_us": clock.seconds["vllm"] / generated * 1e6}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[32, 256, 2048])
    parser.add_argument("--tokens", type=int, default=512, help="of each response")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--release", type=Path, help="a checkout to compare with")
    parser.add_argument("--profile", action="store_true", help="the scheduler, in the last case")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        engine, source = start_vllm(folder, PROMPT_TOKENS + args.tokens)
    _real_core = engine.engine_core  # or it would be shut down in the middle of a turn
    run = partial(measure, engine, source, docs_as_ids(source.tokenizer), large_mixtures_blocks())
    sides = {"this": (ServingEngine, VllmScheduler)}
    if args.release:
        sides["release"] = classes_of(args.release)
    for requests in args.requests:
        turns = defaultdict(list)
        for _, case, side in product(range(args.turns), CASES, sides):
            turns[case, side].append(asyncio.run(run(sides[side], case, requests, args.tokens)))
        for (case, side), rows in turns.items():
            medians = {key: round(median(row[key] for row in rows), 2) for key in rows[0]}
            line = {"requests": requests, "case": case, "code": side, **medians}
            print(json.dumps(line), flush=True)
    if args.profile:
        profiler = cProfile.Profile()
        asyncio.run(run(sides["this"], "both", args.requests[-1], args.tokens, profiler))
        pstats.Stats(profiler, stream=sys.stderr).sort_stats("tottime").print_stats(20)


if __name__ == "__main__":
    main()
