"""From a run's sources to the problems that it trains on and those that it evaluates."""

import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xdapo import config as c
from xdapo.config.judging import JudgerSection
from xdapo.data.golds import same_gold
from xdapo.data.problems import DEMO, LoadedSource, read_source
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
    training: list[LoadedSource]
    evaluation: list[LoadedSource]
    eval_sets: dict[str, list[Problem]]
    formatless: set[str]  # the ids of prompts that ask for no answer format, if one is needed

    @cached_property
    def train(self) -> list[Problem]:
        return _joined(self.training)

    @cached_property
    def held_out(self) -> list[Problem]:
        return _distinct(self.eval_sets.values())

    @property
    def shares(self) -> list[MixturePart]:
        """Of `train`, in its order. Without weights it is drawn from as one."""
        weighted = [
            MixturePart(len(r.problems), r.source.weight) for r in self.training if r.source.weight
        ]
        return weighted if len(weighted) > 1 else [MixturePart(len(self.train), 1.0)]

    @cached_property
    def digest(self) -> str:
        total = sum(share.exact for share in self.shares)
        digest = hashlib.sha256(str([(s.size, str(s.exact / total)) for s in self.shares]).encode())
        for problem in self.train:
            learnt = [problem.id, problem.prompt.tolist(), problem.answer, _plain(problem.columns)]
            digest.update(json.dumps(learnt, sort_keys=True).encode())
        return digest.hexdigest()


Readings = tuple[
    list[LoadedSource], dict[str, list[LoadedSource]]
]  # for training, and by evaluation set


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


def read_sources(experiment: c.Experiment, trains: bool) -> Readings:
    """It needs no model, so a bad file is told first."""
    data, sources = experiment.data, evaluation_sources(experiment)
    if data.eval and not experiment.evaluator:
        log.warning("the evaluator is off, so %s is not used", _names(data.sources("eval")))
    training = []
    if trains or not all(sources.values()):
        if data.train is None:
            advice = "" if trains else ", or EVAL_DATA_PATH"
            raise InputError(f"no training data: set DATA_PATH or data.train{advice}")
        training = [read_source(source, data, held_out=False) for source in data.sources("train")]
    sets = {n: [read_source(s, data, held_out=True) for s in own] for n, own in sources.items()}
    for readings in (training, *sets.values()):
        _merge(readings)
    return training, sets


def make_corpus(
    experiment: c.Experiment,
    readings: Readings,
    renderer: Renderer,
    accepts: Callable[[Problem], bool],
) -> Corpus:
    training, sets = readings
    evaluation = [reading for own in sets.values() for reading in own]
    judger = experiment.judger
    for reading in training + evaluation:
        if reading.problems:
            kept = renderer.tokenize(reading.problems, reading.source.name)
            reading.counts.too_long, reading.problems = len(reading.problems) - len(kept), kept
            _drop_unreadable(reading, accepts, judger)

    eval_sets = {name: _joined(own) for name, own in sets.items()}
    if training:
        _keep_apart(training, _distinct(eval_sets.values()), is_slice=False)
    if not all(sets.values()):
        held_out = hold_out(_joined(training), experiment.data.holdout)
        _keep_apart(training, held_out, is_slice=True)
        eval_sets |= {name: held_out for name, own in sets.items() if not own}

    formatless: set[str] = set()
    for reading in training + evaluation if judger.needs_stated_answer else []:
        formatless |= _formatless(reading, renderer)
    return Corpus(training, evaluation, eval_sets, formatless)


def hold_out(problems: list[Problem], most: int) -> list[Problem]:
    """At most a fifth of the problems, chosen by id: the same for every seed and row order."""
    if len(problems) < 2:
        raise InputError(
            "one problem is too few to hold some out: set EVAL_DATA_PATH or evaluator=none"
        )
    count = max(1, min(most, len(problems) // 5))
    return sorted(problems, key=lambda problem: problem.id)[:count]


def _merge(readings: list[LoadedSource]) -> None:
    """A problem stays in the first source that has it, and in none if they disagree."""
    answers: dict[str, str] = {}
    disputed = {key for reading in readings for key in reading.disputed}
    for problem in _joined(readings):
        if not same_gold(answers.setdefault(problem.id, problem.answer), problem.answer):
            disputed.add(problem.id)
    earlier: set[str] = set()
    for reading in readings:
        name, counts = reading.source.name, reading.counts
        if count := reading.drop(disputed):
            counts.conflicts += count
            log.warning("%s: dropped %d problems whose answer another source disputes", name, count)
        if count := reading.drop(earlier):
            counts.in_earlier_source = count
            log.warning("%s: %d problems are in an earlier source, and count there", name, count)
        earlier |= {problem.id for problem in reading.problems}
    if readings and not earlier:
        raise InputError(f"{_names([r.source for r in readings])} disagree on every answer")


def _drop_unreadable(
    reading: LoadedSource, accepts: Callable[[Problem], bool], judger: JudgerSection
) -> None:
    problems = reading.problems
    goldless = {p.id for p in problems if p.id in reading.goldless and judger.needs_gold(p.columns)}
    refused = [p for p in problems if p.id in goldless or not accepts(p)]
    if not refused:
        return
    notice = (
        f"{len(refused)} of {len(problems)} answers in {reading.source.name} could never be "
        f"matched by this judger, such as {refused[0].answer!r:.80}"
    )
    if refused[0].id in reading.goldless:
        notice += " (an answer that is missing, or is prose, needs a judger of your own)"
    if len(refused) == len(problems):
        raise InputError(notice)
    log.warning("%s; their problems are dropped", notice)
    reading.counts.unreadable_golds = reading.drop({problem.id for problem in refused})


def _keep_apart(training: list[LoadedSource], held_out: list[Problem], is_slice: bool) -> None:
    ids = {problem.id for problem in held_out}
    for reading in training:
        if is_slice:
            reading.counts.held_out = reading.drop(ids)
        else:
            reading.counts.overlap = reading.drop(ids)
    if not any(reading.problems for reading in training):
        names = _names([reading.source for reading in training])
        raise InputError(f"every problem of {names} is also an evaluation problem")
    if not is_slice and (overlap := sum(reading.counts.overlap for reading in training)):
        log.warning("dropped %d training problems that are also evaluated", overlap)
    for reading in training:
        if reading.source.weight and not reading.problems:
            raise InputError(
                f"{reading.source.name} has a weight, but all its problems are evaluated, "
                "disputed, or in an earlier source"
            )


def _formatless(reading: LoadedSource, renderer: Renderer) -> set[str]:
    ids = {
        problem.id
        for problem in reading.problems
        if not any(_FORMAT_REQUEST.search(message["content"]) for message in problem.messages)
        and not _FORMAT_REQUEST.search(renderer.render(problem))  # the chat template may ask
    }
    if ids:
        log.warning(
            "%s: %d of %d prompts ask for no answer format, but the judger needs one, such as "
            "`Answer: ...`. Ask for it in data.template or data.system",
            reading.source.name,
            len(ids),
            len(reading.problems),
        )
    return ids


def _joined(readings: list[LoadedSource]) -> list[Problem]:
    return [problem for reading in readings for problem in reading.problems]


def _distinct(sets: Iterable[list[Problem]]) -> list[Problem]:
    return list({problem.id: problem for problems in sets for problem in problems}.values())


def _names(sources: list[c.Source]) -> str:
    return ", ".join(source.name for source in sources)


def _plain(value: Any) -> Any:
    """The same from any format: a table has only text, and parquet fills gaps with nulls."""
    if isinstance(value, Mapping):
        return {str(k): _plain(v) for k, v in value.items() if v is not None and v != ""}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value)
