"""Plays episodes through the real loops and journal codec, with an engine that follows a script."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import torch
from tiny import EOS, ids, make_problem, make_tokenizer, save_model
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM

from xdapo import config as c
from xdapo.checkpoint.codec import NOTHING_RECORDED, Progress, apply_progress, encode_progress
from xdapo.checkpoint.frames import frame, read_frames
from xdapo.engine.job import Job
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import RolloutJob, SingleTurn
from xdapo.envs.agent_setup import AgentSetup, build_renderer
from xdapo.envs.decoding import ResponseDecoder
from xdapo.types import Group, Rollout

CALLS = [f'<tool_call>{{"name": "add", "arguments": {{"n": {n}}}}}</tool_call>' for n in (1, 2)]


class Writer:
    """An engine that writes its texts in turn, a token a character, and ends each with `stop`.

    It is interrupted every so many tokens, and its weights are then of a new version.
    """

    def __init__(self, *texts, every=10**6, tokenizer=None, stop=EOS):
        self.texts, self.every, self.stop = list(texts), every, stop
        self.tokenizer = tokenizer or make_tokenizer()
        self.contexts, self.generated, self.version = [], 0, 0
        self.is_running = asyncio.Event()
        self.is_running.set()
        self._unwritten = {}

    async def generate(self, request):
        await self.is_running.wait()
        await asyncio.sleep(0)
        job, left = Job(request), self._unwritten.pop(request.seed, None)
        if left is None:
            self.contexts.append(self.tokenizer.decode(job.sequence()))
            encode = self.tokenizer.encode
            left = [t for character in self.texts.pop(0) for t in encode(character)] + [self.stop]
        while not job.finish and len(job.ids) < self.every:
            job.append(left.pop(0), -1.0, self.tokenizer.decode)
        self.generated += len(job.ids)
        generation = job.generation(self.version)
        if not job.finish:
            self._unwritten[request.seed] = left
            self.version += 1
        return generation


class Stage:
    """One agent config's loop. Each rollout that it plays is also rebuilt from journal records."""

    def __init__(self, agent, max_tokens, tokenizer, stop_ids, settings):
        judger = {"judger": None} if isinstance(agent, c.Environment | c.Agent) else {}
        experiment = c.Experiment(name="x", steps=1, agent=agent, **(judger | settings))
        self.renderer = build_renderer(experiment, tokenizer)
        self.decoder = ResponseDecoder(tokenizer.decode, stop_ids)
        self.setup = AgentSetup(experiment, self.renderer, self.decoder)
        self.turn = SingleTurn(SamplingParams(max_tokens, stop_ids=stop_ids))
        self.loop = self.setup.build_loop(self.turn, is_training=True)
        self.records = {}  # by rollout

    async def play(self, engine, rollout=None, problem=None, version=lambda: 0):
        rollout, problem = rollout or Rollout(7, 1.0), problem or make_problem()
        if problem.messages:
            problem = replace(problem, prompt=self.renderer.encode([problem])[0])
        records, recorded = self.records.setdefault(rollout, []), NOTHING_RECORDED

        def on_progress():
            nonlocal recorded
            records.append(frame(encode_progress(rollout, recorded)))
            recorded = Progress.of(rollout)

        on_progress()
        await self.loop.run(
            RolloutJob(engine, Group(0, problem, [rollout]), rollout, version, on_progress)
        )
        assert encode_progress(self.from_journal(rollout)) == encode_progress(rollout)
        return rollout

    def from_journal(self, rollout, count=None):
        """Returns the rollout as a resume would find it, after a kill at that many records."""
        rebuilt = rollout.unstarted()
        with NamedTemporaryFile(buffering=0) as file:
            file.write(b"".join(self.records[rollout][:count]))
            added = [apply_progress(rebuilt, record) for record, _ in read_frames(Path(file.name))]
        assert sum(added) == rebuilt.num_generated
        return rebuilt

    def texts(self, sequence):
        return [message["content"] for message in self.decoder.turns(sequence)]


@asynccontextmanager
async def stage(agent, max_tokens=999, tokenizer=None, stop_ids=(EOS,), **settings):
    opened = Stage(agent, max_tokens, tokenizer or make_tokenizer(), frozenset(stop_ids), settings)
    try:
        yield opened
    finally:
        await opened.setup.close()


def tokenizer_of(family):
    """Returns a tiny tokenizer with a real model's chat template, as TRL ships it, and its stop."""
    tokenizer = make_tokenizer()
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    tokenizer.chat_template = (folder / f"{family}.jinja").read_text()
    if family.startswith("llama"):
        special = ["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>"]
        tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    else:
        special = ["<|im_end|>", "<|im_start|>"]
        tags = ["tool_call", "tool_response", "think"]
        tokenizer.add_tokens([f"<{slash}{tag}>" for tag in tags for slash in ("", "/")])
    tokenizer.add_tokens([AddedToken(text, special=True) for text in special], special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids(special[0])


def save_tool_user(folder, **changes):
    """A random model that often calls the tool `add`, since each of `CALLS` is one token."""
    model = AutoModelForCausalLM.from_pretrained(save_model(folder, eos_bias=1.5, **changes))
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(CALLS)
    with torch.no_grad():
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(CALLS), 0] = 1.3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sampled(rollout):
    """Returns the ids that are trained on, in all of a rollout's sequences."""
    return ids(np.concatenate([s.ids[s.mask] for s in rollout.sequences])).tolist()
