"""Builds a run's training and evaluation sets from its sources.

There are two steps. `read_sources` needs no model, so a bad file is reported before one is fetched.
`make_corpus` then tokenizes, drops what cannot be used, and keeps evaluation out of training.
"""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from xdapo import config as c
from xdapo.config.judging import JudgerSection
from xdapo.data.golds import same_gold
from xdapo.data.problems import (
    DEMO,
    IF_ROWS_DIFFER,
    LoadedSource,
    ReadOptions,
    format_independent,
    question_id,
    read_source,
    row_key,
)
from xdapo.data.prompts import Renderer
from xdapo.data.sampler import MixturePart
from xdapo.errors import InputError
from xdapo.types import Problem

# A bare "Answer:" that ends the prompt is where the response begins, so it asks for nothing.
_FORMAT_REQUEST = re.compile(
    r"boxed\{|\\boxed|\\fbox|####|(?<!\n)answer[\W_]{0,3}[:\uff1a]|\nanswer\W{0,3}:(?!\s*\Z)",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """The tokenized problems that a run trains on and evaluates, and their sources."""

    training: list[LoadedSource]
    evaluation: list[LoadedSource]
    eval_sets: dict[str, list[Problem]]
    ids_without_format: set[str]  # prompts that ask for no answer format, if one is needed

    @cached_property
    def train(self) -> list[Problem]:
        """The training problems, one source after another."""
        return _all_problems(self.training)

    @cached_property
    def held_out(self) -> list[Problem]:
        """The problems of all the evaluation sets, each once."""
        return _distinct(self.eval_sets.values())

    @property
    def mixture(self) -> list[MixturePart]:
        """The size and mixture weight of each part of `train`. Without weights it is one part."""
        weighted = [
            MixturePart(len(loaded.problems), loaded.source.weight)
            for loaded in self.training
            if loaded.source.weight
        ]
        return weighted if len(weighted) > 1 else [MixturePart(len(self.train), 1.0)]

    @cached_property
    def digest(self) -> str:
        """A hash of all in the data that decides what is learnt, whatever its paths and formats."""
        total = sum(part.exact_weight for part in self.mixture)
        mixture = [(part.size, str(part.exact_weight / total)) for part in self.mixture]
        digest = hashlib.sha256(str(mixture).encode())
        for problem in self.train:
            columns = format_independent(problem.columns)
            learnt = [problem.id, problem.prompt.tolist(), problem.answer, columns]
            digest.update(json.dumps(learnt, sort_keys=True).encode())
        return digest.hexdigest()


class LoadedSources(NamedTuple):
    """All of a run's sources, read but not yet tokenized."""

    training: list[LoadedSource]
    by_eval_set: dict[str, list[LoadedSource]]  # a set with none takes the held-out slice


def evaluation_sources(experiment: c.Experiment) -> dict[str, list[c.Source]]:
    """Returns each evaluation set's sources. A set with none takes the held-out slice."""
    data = experiment.data
    train, default = data.sources("train"), data.sources("eval")
    if not default and [source.path for source in train] == [DEMO]:
        default = train  # the demo has held-out problems of its own
    return {
        name: data.listed(eval_set.data, field=f"evaluator.sets.{name}.data") or default
        for name, eval_set in experiment.eval_sets.items()
    }


def read_sources(
    experiment: c.Experiment, trains: bool, *, is_legacy: bool = False
) -> LoadedSources:
    """Reads a run's sources. Unless it `trains`, training data is read only to hold a slice out.

    `ReadOptions` describes `is_legacy`.
    """
    options = ReadOptions.of(experiment, is_legacy)
    data, eval_sources = experiment.data, evaluation_sources(experiment)
    if data.eval and not experiment.evaluator:
        log.warning("the evaluator is off, so %s is not used", _names(data.sources("eval")))
    training = []
    if trains or not all(eval_sources.values()):
        if data.train is None:
            advice = "" if trains else ", or EVAL_DATA_PATH"
            raise InputError(f"no training data: set DATA_PATH or data.train{advice}")
        training = _read_pool(data.sources("train"), data, options, held_out=False)
    by_eval_set = {
        name: _read_pool(sources, data, options, held_out=True)
        for name, sources in eval_sources.items()
    }
    return LoadedSources(training, by_eval_set)


def _read_pool(
    sources: list[c.Source], data: c.Data, options: ReadOptions, held_out: bool
) -> list[LoadedSource]:
    copies: Counter[str] = Counter()
    pool = [
        read_source(source, data, held_out=held_out, options=options, copies=copies)
        for source in sources
    ]
    _deduplicate(pool)
    return pool


def make_corpus(
    experiment: c.Experiment,
    sources: LoadedSources,
    renderer: Renderer,
    accepts: Callable[[Problem], bool],
) -> Corpus:
    """Tokenizes the problems, and drops from `sources` those that the run cannot use.

    `accepts` says whether the judger could ever match a problem's gold answer.
    """
    training, by_eval_set = sources
    evaluation = [loaded for pooled in by_eval_set.values() for loaded in pooled]
    judger = experiment.judging
    for loaded in training + evaluation:
        if loaded.problems:
            kept = renderer.tokenize(loaded.problems, loaded.source.name)
            loaded.counts.too_long = len(loaded.problems) - len(kept)
            loaded.problems = kept
            _drop_unreadable_golds(loaded, accepts, judger)

    eval_sets = {name: _all_problems(pooled) for name, pooled in by_eval_set.items()}
    if training:
        _drop_from_training(training, _distinct(eval_sets.values()), is_slice=False)
    if not all(by_eval_set.values()):
        held_out = hold_out(_all_problems(training), experiment.data.holdout)
        _drop_from_training(training, held_out, is_slice=True)
        eval_sets |= {name: held_out for name, pooled in by_eval_set.items() if not pooled}

    ids_without_format: set[str] = set()
    if judger.needs_stated_answer:
        for loaded in training + evaluation:
            ids_without_format |= _ids_without_answer_format(loaded, renderer)
    return Corpus(training, evaluation, eval_sets, ids_without_format)


def hold_out(problems: list[Problem], most: int) -> list[Problem]:
    """Returns at most a fifth of the problems, chosen by id: the same for any seed and order."""
    if len(problems) < 2:
        raise InputError(
            "one problem is too few to hold some out: set EVAL_DATA_PATH or evaluator=none"
        )
    count = max(1, min(most, len(problems) // 5))
    # Rows that were not merged can share a question, and then go to one side together.
    chosen: list[Problem] = []
    for _, group in groupby(sorted(problems, key=lambda problem: problem.id), question_id):
        if len(chosen) + len(siblings := list(group)) <= count:
            chosen += siblings
    if len(chosen) >= count / 2:
        return chosen
    return sorted(problems, key=lambda problem: problem.id.rpartition("-")[2])[:count]


def _deduplicate(sources: list[LoadedSource]) -> None:
    """Keeps a problem in the first source that has it, or in none if their answers disagree."""
    answers: dict[str, str] = {}
    disputed = {key for loaded in sources for key in loaded.disputed}
    for problem in _all_problems([each for each in sources if each.options.needs_answers]):
        if not same_gold(answers.setdefault(problem.id, problem.answer), problem.answer):
            disputed.add(problem.id)
    earlier: set[str] = set()
    for loaded in sources:
        name, counts = loaded.source.name, loaded.counts
        if count := loaded.drop(disputed):
            counts.conflicts += count
            log.warning("%s: dropped %d problems whose answer another source disputes", name, count)
        if count := loaded.drop(earlier):
            counts.in_earlier_source = count
            log.warning("%s: %d problems are in an earlier source, and count there", name, count)
        earlier |= {problem.id for problem in loaded.problems}
    if sources and not earlier:
        raise InputError(
            f"{_names([loaded.source for loaded in sources])} disagree on every answer. "
            f"{IF_ROWS_DIFFER}"
        )


def _drop_unreadable_golds(
    loaded: LoadedSource, accepts: Callable[[Problem], bool], judger: JudgerSection
) -> None:
    """Drops the problems whose gold the judger could never match, and fails if that is all."""
    problems = loaded.problems
    goldless = {p.id for p in problems if p.id in loaded.goldless and judger.needs_gold(p.columns)}
    refused = [p for p in problems if p.id in goldless or not accepts(p)]
    missing = sum(not problem.answer for problem in refused)
    if loaded.options.are_episodes and missing > len(problems) / 2:
        raise InputError(
            f"the judger needs gold answers, which {missing} of the {len(problems)} rows of "
            f"{loaded.source.name} lack. If the episodes give their own reward, set judger=None"
        )
    if not refused:
        return
    notice = (
        f"{len(refused)} of {len(problems)} answers in {loaded.source.name} could never be "
        f"matched by this judger, such as {refused[0].answer!r:.80}"
    )
    if refused[0].id in loaded.goldless:
        notice += " (an answer that is missing, or is prose, needs a judger of your own)"
    if len(refused) == len(problems):
        raise InputError(notice)
    log.warning("%s; their problems are dropped", notice)
    loaded.counts.unreadable_golds = loaded.drop({problem.id for problem in refused})


def _drop_from_training(
    training: list[LoadedSource], held_out: list[Problem], is_slice: bool
) -> None:
    """Drops the evaluated problems from training, counted as the held-out slice or as overlap."""
    ids = {problem.id for problem in held_out}
    if not is_slice:
        ids |= _unmerged_copies(_all_problems(training), held_out)
    for loaded in training:
        if is_slice:
            loaded.counts.held_out = loaded.drop(ids)
        else:
            loaded.counts.overlap = loaded.drop(ids)
    if not any(loaded.problems for loaded in training):
        names = _names([loaded.source for loaded in training])
        raise InputError(f"every problem of {names} is also an evaluation problem")
    if not is_slice and (overlap := sum(loaded.counts.overlap for loaded in training)):
        log.warning("dropped %d training problems that are also evaluated", overlap)
    for loaded in training:
        if loaded.source.weight and not loaded.problems:
            raise InputError(
                f"{loaded.source.name} has a weight, but all its problems are evaluated, "
                "disputed, or in an earlier source"
            )


def _unmerged_copies(problems: list[Problem], held_out: list[Problem]) -> set[str]:
    """Returns the ids of the problems that were not merged, and are evaluated under another id.

    The question and the gold identify a problem, unless training has that question several times.
    Then it takes the other columns too.
    """
    questions = set(map(question_id, held_out))
    shared = [p for p in problems if p.question and "-" in p.id and question_id(p) in questions]
    rows = {row_key(question_id(p), p.answer, p.columns) for p in held_out} if shared else set()
    counts = Counter(map(question_id, shared))
    golds = {(question_id(p), p.answer) for p in held_out}
    return {
        p.id
        for p in shared
        if row_key(question_id(p), p.answer, p.columns) in rows
        or (counts[question_id(p)] == 1 and (question_id(p), p.answer) in golds)
    }


def _ids_without_answer_format(loaded: LoadedSource, renderer: Renderer) -> set[str]:
    """Returns the ids of the prompts that ask for no answer format, and warns of them."""
    ids = {
        problem.id
        for problem in loaded.problems
        if problem.question
        and not any(_FORMAT_REQUEST.search(message["content"]) for message in problem.messages)
        and not _FORMAT_REQUEST.search(renderer.render(problem))  # the chat template may ask
    }
    if ids:
        log.warning(
            "%s: %d of %d prompts ask for no answer format, but the judger needs one, such as "
            "`Answer: ...`. Ask for it in data.template or data.system",
            loaded.source.name,
            len(ids),
            len(loaded.problems),
        )
    return ids


def _all_problems(sources: list[LoadedSource]) -> list[Problem]:
    return [problem for loaded in sources for problem in loaded.problems]


def _distinct(sets: Iterable[list[Problem]]) -> list[Problem]:
    return list({problem.id: problem for problems in sets for problem in problems}.values())


def _names(sources: list[c.Source]) -> str:
    return ", ".join(source.name for source in sources)
