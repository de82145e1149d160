"""Everything that can be checked and prepared before any weights load."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from xdapo.config import VLLM, EvalSet, Experiment
from xdapo.data.adaptive.curriculum import stated_difficulties
from xdapo.data.adaptive.sampler import AdaptiveSampler, is_adaptive
from xdapo.data.corpus import Corpus, make_corpus, read_sources
from xdapo.data.prompts import Renderer
from xdapo.data.sampler import ProblemSampler
from xdapo.engine.protocol import Sampling
from xdapo.envs.agent_loop import AgentLoop, SingleTurn
from xdapo.envs.environments import DialogueEnvironment, build_environment
from xdapo.envs.multi_turn import Environment, MultiTurn
from xdapo.errors import InputError
from xdapo.judge.judgers import Judger, build_judger
from xdapo.memory.auto import ASSUMED_GPU_GB, chosen_settings, resolve_settings
from xdapo.memory.estimate import MemoryEstimate, MemoryInputs, estimate_memory
from xdapo.memory.limits import check_memory
from xdapo.memory.shape import ModelShape
from xdapo.model.fit import check_model_fits
from xdapo.model.source import ModelSource, find_model
from xdapo.monitor.trackers import check_trackers
from xdapo.resources.gpu import Gpu
from xdapo.resources.hardware import Hardware, assume_hardware, choose_hardware
from xdapo.resources.placement import Placement, place
from xdapo.types import Finish, Ids, Problem, Rollout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    experiment: Experiment  # on GPUs, with a value for each setting that was left to memory
    requested: Experiment  # as the user gave it, which is what a resume compares
    model: ModelSource
    hardware: Hardware
    placement: Placement
    sampling: Sampling
    eval_sampling: dict[str, Sampling]  # by set
    judger: Judger
    corpus: Corpus
    renderer: Renderer
    environment: Environment | None  # None: responses have one turn
    trains: bool  # False for an evaluation

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @property
    def dtype(self) -> torch.dtype:
        return self.hardware.dtype

    @property
    def train(self) -> list[Problem]:
        return self.corpus.train

    @property
    def held_out(self) -> list[Problem]:
        return self.corpus.held_out

    @property
    def data_digest(self) -> str:
        """Of all in the data that decides what is learnt, whatever its paths and formats."""
        return self.corpus.digest

    @property
    def max_length(self) -> int:
        longest = max(len(problem.prompt) for problem in self.train + self.held_out)
        if self.experiment.augmentation:
            longest = self.experiment.data.max_prompt_tokens
        return longest + max(s.max_tokens for s in (self.sampling, *self.eval_sampling.values()))

    @cached_property
    def memory_inputs(self) -> MemoryInputs:
        return MemoryInputs(
            shape=ModelShape.from_model(self.model.skeleton()),
            dtype=self.dtype,
            max_length=self.max_length,
            on_gpu=self.device.type == "cuda",
            gpu=self.hardware.gpu,
            gpus=self.hardware.gpus,
            trains=self.trains,
        )

    def estimate_memory(self) -> MemoryEstimate:
        return estimate_memory(self.experiment, self.memory_inputs)

    def check_memory(self, may_refuse: bool) -> None:
        """Warns if the run is estimated not to fit, or refuses a GPU run that is far from it."""
        check_memory(self.estimate_memory(), self.requested, self.memory_inputs, may_refuse)

    def sampler(self) -> ProblemSampler:
        experiment = self.experiment
        if is_adaptive(experiment):
            return AdaptiveSampler(self.train, experiment, self.corpus.shares, self.renderer)
        return ProblemSampler(
            self.train, experiment.sampler, experiment.seed, experiment.epochs, self.corpus.shares
        )

    def agent(self, sampling: Sampling, wants_routes: bool = False) -> AgentLoop:
        turn, config = SingleTurn(sampling, wants_routes), self.experiment.agent
        if not (config and self.environment):
            return turn
        return MultiTurn(turn, self.environment, config.max_turns, self.renderer, self._text)

    def summary(self) -> dict[str, str | int]:
        return {
            "model": self.model.path,
            "device": self.device.type,
            "dtype": str(self.dtype).removeprefix("torch."),
            "engine": self.experiment.engine.kind,
            "nodes": self.placement.nodes,
            "ranks": self.placement.trainers,
            "engines": len(self.placement.engines),
            "train_problems": len(self.train),
            "eval_problems": len(self.held_out),
        }

    def response_text(self, rollout: Rollout) -> str:
        return self._text(rollout.ids, rollout.finish is Finish.STOP)

    def last_turn_text(self, rollout: Rollout) -> str:
        """What is judged: a tool's output must not pass for the model's answer."""
        return self._text(rollout.turns()[-1], rollout.finish is Finish.STOP)

    def _text(self, ids: Ids, has_stopped: bool = True) -> str:
        """Without the stop token, but with other special tokens: `</think>` may be one."""
        ends_in_stop = has_stopped and ids[-1] in self.sampling.stop_ids
        return self.model.decode(ids[:-1] if ends_in_stop else ids)


def make_plan(experiment: Experiment, trains: bool = True, gpu: Gpu | None = None) -> Plan:
    """With `gpu` the plan is for GPUs of that size elsewhere, and cannot be run."""
    data = experiment.data
    if trains:
        check_trackers(experiment.trackers)
    hardware = assume_hardware(experiment, gpu) if gpu else choose_hardware(experiment)
    readings = read_sources(experiment, trains)

    model = find_model(experiment.model, needs_weights=not gpu)
    check_model_fits(experiment, model, hardware.device)
    if trains and model.adapter and (lora := experiment.model.lora) and lora.export == "adapter":
        raise InputError(
            f"{model.adapter} is an adapter itself, so model.lora.export must be merged"
        )
    sampling = _sampling(experiment, model)
    by_set = {
        name: _eval_sampling(own, sampling, data.max_prompt_tokens, model)
        for name, own in experiment.eval_sets.items()
    }
    judger, environment = build_judger(experiment.judger), build_environment(experiment.agent)
    renderer = Renderer(data, model.tokenizer, environment.instructions if environment else None)
    corpus = make_corpus(experiment, readings, renderer, judger.accepts)

    plan = Plan(
        experiment=experiment,
        requested=experiment,
        model=model,
        hardware=hardware,
        placement=place(experiment, hardware.gpus),
        sampling=sampling,
        eval_sampling=by_set,
        judger=judger,
        corpus=corpus,
        renderer=renderer,
        environment=environment,
        trains=trains,
    )
    if environment:
        renderer.between_turns("", 0)  # the chat template may allow no second turn
    if isinstance(environment, DialogueEnvironment):
        for problem in plan.train + plan.held_out:
            environment.binder.check(problem)
    if experiment.curriculum and trains:
        is_stated = stated_difficulties(experiment.curriculum, plan.train)
        log.info("curriculum: by %s", "stated difficulty" if is_stated else "the results so far")
    is_corrected = experiment.loss.tis_cap is not None or experiment.loss.old_logprobs == "engine"
    if experiment.engine.quantization and not is_corrected and trains:
        log.warning("with loss.tis_cap=none, nothing corrects for the quantized rollouts")
    highest = max(int(problem.prompt.max()) for problem in plan.train + plan.held_out)
    if highest >= model.vocabulary:
        raise InputError(f"the tokenizer gives id {highest}, which {model.path} does not have")
    log.info("model: %s, on %s in %s", model.path, plan.device, plan.summary()["dtype"])
    if plan.device.type == "cuda":
        plan = _fitted_to_memory(plan)
    if plan.placement.on_ray:
        log.info("on Ray, %s", plan.placement)
    if not experiment.logprobs_are_comparable:
        log.warning("vLLM's log-probs include the sampler's cuts, so the mismatch is unmeasured")
    log.info(
        "stop tokens: %s", ", ".join(repr(model.decode([i])) for i in sorted(sampling.stop_ids))
    )
    log.info("problems: %d to train on, %d held out", len(plan.train), len(plan.held_out))
    return plan


def _fitted_to_memory(plan: Plan) -> Plan:
    resolved = resolve_settings(plan.requested, plan.memory_inputs)
    chosen = chosen_settings(plan.requested, resolved)
    if not plan.hardware.gpu:
        log.info("this machine has no GPU to go by, so the run's memory is not checked")
        if isinstance(resolved.engine, VLLM) and any(key.startswith("engine.") for key in chosen):
            log.info("vLLM is sized for GPUs of %d GB", ASSUMED_GPU_GB)
    if chosen:
        shown = " ".join(f"{field}={value}".lower() for field, value in chosen.items())
        log.info("chosen for memory: %s", shown)
    return replace(plan, experiment=resolved, placement=place(resolved, plan.hardware.gpus))


def _sampling(experiment: Experiment, model: ModelSource) -> Sampling:
    sampler, prompt_tokens = experiment.sampler, experiment.data.max_prompt_tokens
    _check_context(model, prompt_tokens, sampler.max_tokens, "sampler.max_tokens")
    own_ids = {stop for stop in sampler.stop if isinstance(stop, int)}
    if beyond := [token for token in own_ids if token >= model.vocabulary]:
        raise InputError(f"sampler.stop has id {beyond[0]}, beyond the model's vocabulary")
    stop_ids = frozenset(token for token in model.stop_ids | own_ids if token < model.vocabulary)
    if not stop_ids and not sampler.stop:
        raise InputError("the model names no end-of-sequence token: set sampler.stop")
    return Sampling(
        max_tokens=sampler.max_tokens,
        temperature=sampler.temperature,
        top_p=sampler.top_p,
        top_k=sampler.top_k,
        min_tokens=sampler.min_tokens,
        stop_ids=stop_ids,
        stop_strings=tuple(stop for stop in sampler.stop if isinstance(stop, str)),
    )


def _eval_sampling(
    own: EvalSet, usual: Sampling, prompt_tokens: int, model: ModelSource
) -> Sampling:
    """Responses stop as in training."""
    max_tokens = own.max_tokens or usual.max_tokens
    _check_context(model, prompt_tokens, max_tokens, "the evaluator's max_tokens")
    return replace(
        usual, max_tokens=max_tokens, temperature=own.temperature, top_p=own.top_p, top_k=own.top_k
    )


def _check_context(model: ModelSource, prompt_tokens: int, max_tokens: int, field: str) -> None:
    if model.context and prompt_tokens + max_tokens > model.context:
        raise InputError(
            f"data.max_prompt_tokens ({prompt_tokens}) plus {field} ({max_tokens}) exceeds the "
            f"model's context of {model.context} tokens"
        )
