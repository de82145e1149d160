"""Builds the half of a run that holds no weights: its problems, environment and reward."""

import math
from datetime import datetime

from xdapo.config import Environment, Experiment
from xdapo.data.adaptive.sampler import AdaptiveSampler, is_adaptive
from xdapo.data.corpus import Corpus, LoadedSources, make_corpus
from xdapo.data.sampler import ProblemSampler
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import SingleTurn
from xdapo.envs.agent_setup import AgentSetup, build_renderer
from xdapo.envs.decoding import ResponseDecoder
from xdapo.errors import InputError
from xdapo.judge.judgers import build_judger
from xdapo.judge.scorer import Scorer
from xdapo.model.source import ModelSource
from xdapo.orchestrator.evaluator import Evaluator
from xdapo.orchestrator.rollout_runner import RolloutRunner
from xdapo.orchestrator.samples import SampleFormatter
from xdapo.orchestrator.sampling_params import (
    check_end_of_turn,
    evaluation_sampling,
    training_sampling,
)


class TaskSetup:
    """Holds a run's problems, environment and judger, and builds the parts that use them."""

    def __init__(
        self,
        experiment: Experiment,
        model: ModelSource,
        sources: LoadedSources,
        now: datetime | None,
        is_legacy: bool = False,
    ) -> None:
        self.now = now  # the time that the chat template reads
        self._experiment = experiment
        self._sampling = training_sampling(experiment, model)
        self._eval_sampling = evaluation_sampling(experiment, model, self._sampling)
        self._judger = None
        if experiment.judger:
            has_environments = isinstance(experiment.agent, Environment)
            self._judger = build_judger(experiment.judger, has_environments=has_environments)
        added = model.tokenizer.added_tokens_decoder
        special_ids = frozenset(token for token in added if added[token].special)
        self.decoder = ResponseDecoder(model.decode, self._sampling.stop_ids, special_ids)
        self._renderer = build_renderer(experiment, model.tokenizer, now, is_legacy)
        self._agent = AgentSetup(experiment, self._renderer, self.decoder)
        accepts = self._judger.accepts if self._judger else lambda problem: True
        self.corpus: Corpus = make_corpus(experiment, sources, self._renderer, accepts)
        self.sample_formatter = SampleFormatter(
            self.decoder, has_turns=experiment.agent is not None
        )
        self._check(model)
        check_end_of_turn(self._renderer.end_of_turn(), experiment, model)

    def _check(self, model: ModelSource) -> None:
        """Refuses now what would otherwise fail in the middle of a rollout."""
        problems = self.corpus.train + self.corpus.held_out
        self._agent.check(problems)
        highest = max(int(problem.prompt.max(initial=0)) for problem in problems)
        if highest >= model.vocab_size:
            raise InputError(f"the tokenizer gives id {highest}, which {model.path} does not have")

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its response can have together."""
        if self._experiment.augmentation or self._experiment.has_episodes:
            prompt = self._experiment.data.max_prompt_tokens
        else:
            prompt = max(len(p.prompt) for p in self.corpus.train + self.corpus.held_out)
        return prompt + max(s.max_tokens for s in (self._sampling, *self._eval_sampling.values()))

    def build_sampler(self) -> ProblemSampler:
        """Returns a sampler of the training problems that has drawn none yet."""
        experiment, corpus = self._experiment, self.corpus
        if is_adaptive(experiment):
            return AdaptiveSampler(corpus.train, experiment, corpus.mixture, self._renderer)
        return ProblemSampler(
            corpus.train,
            experiment.sampler,
            experiment.seed,
            experiment.epochs,
            corpus.mixture,
            experiment.rests,
        )

    def build_training_runner(self) -> RolloutRunner:
        return self._runner(self._sampling, is_training=True)

    def build_evaluator(self) -> Evaluator:
        return Evaluator(
            self._experiment,
            self.corpus.eval_sets,
            lambda name: self._runner(self._eval_sampling[name], is_training=False),
            self.sample_formatter,
        )

    def _runner(self, sampling: SamplingParams, is_training: bool) -> RolloutRunner:
        """Returns a runner. Only training's records experts, and penalises long responses."""
        experiment = self._experiment
        turn = SingleTurn(sampling, wants_routes=is_training and experiment.trainer.routing_replay)
        draws = len(self.corpus.train) * (experiment.epochs or 0)
        scorer = Scorer(
            self._judger,
            experiment.judging,
            self.decoder,
            overlong=experiment.overlong if is_training else None,
            max_tokens=sampling.max_tokens,
            total_steps=experiment.steps or math.ceil(draws / experiment.sampler.prompts),
            is_training=is_training,
        )
        return RolloutRunner(self._agent.build_loop(turn, is_training), scorer)

    async def close(self) -> None:
        """Closes every environment, and ends the endpoint and the worker processes."""
        await self._agent.close()
        if self._judger:
            await self._judger.close()
