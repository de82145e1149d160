"""Builds the half of a run that holds no weights: its problems, environment and reward."""

import math
from datetime import datetime

from xdapo.config import Experiment
from xdapo.data.adaptive.sampler import AdaptiveSampler, is_adaptive
from xdapo.data.corpus import Corpus, LoadedSources, make_corpus
from xdapo.data.prompts import Renderer
from xdapo.data.sampler import ProblemSampler
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import AgentLoop, SingleTurn
from xdapo.envs.decoding import ResponseDecoder
from xdapo.envs.environments import DialogueEnvironment, build_environment
from xdapo.envs.multi_turn import MultiTurn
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
        self._judger = build_judger(experiment.judger)
        self._environment = environment = build_environment(experiment.agent)
        instructions = environment.instructions if environment else None
        self._renderer = Renderer(experiment.data, model.tokenizer, instructions, now, is_legacy)
        self.corpus: Corpus = make_corpus(experiment, sources, self._renderer, self._judger.accepts)
        added = model.tokenizer.added_tokens_decoder
        special_ids = frozenset(token for token in added if added[token].special)
        self.decoder = ResponseDecoder(model.decode, self._sampling.stop_ids, special_ids)
        self.sample_formatter = SampleFormatter(self.decoder, counts_turns=environment is not None)
        self._check(model)
        check_end_of_turn(self._renderer.end_of_turn(), experiment, model)

    def _check(self, model: ModelSource) -> None:
        """Refuses now what would otherwise fail in the middle of a rollout."""
        problems = self.corpus.train + self.corpus.held_out
        if self._environment:
            self._renderer.observation_ids("", 0)  # the chat template may allow no second turn
        if isinstance(self._environment, DialogueEnvironment):
            for problem in problems:
                self._environment.binder.check(problem.columns)
        highest = max(int(problem.prompt.max()) for problem in problems)
        if highest >= model.vocab_size:
            raise InputError(f"the tokenizer gives id {highest}, which {model.path} does not have")

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its response can have together."""
        if self._experiment.augmentation:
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
            corpus.train, experiment.sampler, experiment.seed, experiment.epochs, corpus.mixture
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
        agent: AgentLoop = turn
        if experiment.agent and self._environment:
            agent = MultiTurn(
                turn,
                self._environment,
                experiment.agent.max_turns,
                self._renderer,
                self.decoder,
            )
        draws = len(self.corpus.train) * (experiment.epochs or 0)
        scorer = Scorer(
            self._judger,
            experiment.judger,
            self.decoder,
            overlong=experiment.overlong if is_training else None,
            max_tokens=sampling.max_tokens,
            total_steps=experiment.steps or math.ceil(draws / experiment.sampler.prompts),
            is_training=is_training,
        )
        return RolloutRunner(agent, scorer)

    async def close(self) -> None:
        """Ends the worker processes of the judger and the environment."""
        await self._judger.close()
        if self._environment:
            await self._environment.close()
