import json
import linecache
import sys
from types import ModuleType

import pytest

from xdapo import config as c
from xdapo.checkpoint.settings import Settings
from xdapo.config.overrides import apply_overrides

BASE = c.Experiment(name="x", steps=1)
SOURCES = {
    "function": """
BONUS = 1
def helper(text): return len(text) * BONUS
def judge(response, answer):
    return sum(helper(response) for _ in answer)
""",
    "lambda": "BONUS = 1\njudge = lambda response, answer: BONUS\n",
    "closure": """
BONUS = 1
def make(n):
    def inner(response, answer): return n
    return inner
judge = make(BONUS)
""",
    "object": """
class Judge:
    def __init__(self, scale): self.scale = scale
    def __call__(self, response, answer):
        BONUS = 1
        return self.scale * BONUS
judge = Judge(2)
""",
    "method": """
class Judge:
    def score(self, response, answer):
        BONUS = 1
        return BONUS
judge = Judge().score
""",
    "partial": """
from functools import partial
BONUS = 1
class Client: ...
def score(response, answer, client, *, bonus=BONUS): return bonus
judge = partial(score, client=Client())
""",
    # These two have a global whose name is only a word of the function's source.
    "shadowing": """
BONUS = 1
answer = "4"
def judge(response, answer): return BONUS
""",
    "dunder": """
BONUS = 1
def judge(response, answer): return len(type(answer).__name__) + BONUS
""",
}
# What release 0cdb1cb stored for each, from a config file.
STORED_BEFORE = {
    "function": "xdapo_experiment.judge (code be1dd742)",
    "lambda": "xdapo_experiment.<lambda> (code 83c8fa10)",
    "closure": "xdapo_experiment.make.<locals>.inner (code cdcd70f5)",
    "object": "xdapo_experiment.Judge (code 1f956ab5)",
    "method": "xdapo_experiment.Judge.score (code be7b642c)",
    "partial": {
        "function": "xdapo_experiment.score (code 67218c00)",
        "args": [],
        "keywords": {"client": "<xdapo_experiment.Client object>"},
    },
    "shadowing": "xdapo_experiment.judge (code 2060e5b2)",
    "dunder": "xdapo_experiment.judge (code 0e57d589)",
}
PLACES = {
    "config": "xdapo_experiment",
    "script": "__main__",
    "notebook": "__main__",
    "module": "rewards.mine",
}


def settings(experiment, data="digest"):
    return Settings(experiment, data, [])


def changes(old, new):
    return settings(new).changes_since(json.loads(settings(old).text))


def classed(found):
    return {change.field: (change.alters_learning, change.alters_replay) for change in found}


@pytest.fixture
def define(tmp_path_factory, monkeypatch):
    def define(source, place):
        module = ModuleType(PLACES[place])
        path = tmp_path_factory.mktemp("code") / "judging.py"
        if place == "notebook":  # as in IPython: no file, but the cell's lines and more globals
            cell = (len(source), None, source.splitlines(keepends=True), str(path))
            monkeypatch.setitem(linecache.cache, str(path), cell)
            vars(module).update(_="", response="left by another cell")
        else:
            path.write_text(source)
            module.__file__ = str(path)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, module.__name__, module)
            exec(compile(source, str(path), "exec"), vars(module))
            return settings(BASE.replace(judger=module.judge))

    return define


FREE, LEARNING, REPLAYED = (False, False), (True, False), (True, True)
MARKS = {
    FREE: """
        name=y steps=2 work_dir=there data.holdout=9 resources.nodes=2 evaluator.every=1
        evaluator.sets.more.samples=1 checkpoint.every=1 trackers.tensorboard=true
        engine.max_requests=1 engine.memory_fraction=0.1 engine.args.quantization_config=1
        model.kernels=plain model.trust_remote_code=true model.allow_fallback=true
        model.lora.export=adapter agent.workers=1 agent.timeout_s=1 schedule.trainers=1
        filter.max_batches=1 loss.mode=eager loss.chunk_tokens=1 judger.max_error_rate=0
        judger.judgers.math.workers=1 judger.judgers.nested.judgers.len.timeout_s=1
        trainer.pack_tokens=9999 trainer.activation_checkpointing=false trainer.offload=true
        trainer.checkpointed_layers=1 trainer.sequence_parallel=2 trainer.compile=true
        trainer.offload_optimizer=true trainer.profile_step=1
    """,
    LEARNING: """
        seed=1 sampler.samples=2 engine.quantization=int8 agent.max_turns=2 agent=none
        schedule.oversample=2 filter=none filter.metric=reward curriculum={} judger.cut_off=judge
        judger.judgers.math.extract=last_number judger.weights.workers=2 overlong.buffer_tokens=2
        overlong.penalty=2 trainer.lr=1 trainer.lr_schedule=cosine trainer.warmup=1
        trainer.updates=2
    """,
    REPLAYED: """
        model.path=other model.dtype=float32 model.config_overrides.kernels=1 model.lora.rank=1
        model.lora=none loss.clip_low=0.1 loss.critic={} overlong=none overlong.filter=true
        trainer.betas=[0,0] trainer.weight_decay=0 trainer.max_grad_norm=none trainer.passes=2
        trainer.routing_replay=true
    """,
}
FULL = BASE.replace(
    model=c.Model(lora=c.LoRA()),
    engine=c.VLLM(),
    agent=len,
    schedule=c.Disaggregated(),
    overlong=c.Overlong(buffer_tokens=1),
    judger=c.WeightedJudger(
        judgers={
            "math": c.MathJudger(),
            "workers": c.StrictJudger(),
            "nested": c.SourceJudger(judgers={"len": len}),
        }
    ),
)


@pytest.mark.parametrize(
    ("override", "mark"), [(item, mark) for mark, items in MARKS.items() for item in items.split()]
)
def test_a_change_is_classed_by_its_fields_mark(override, mark):
    changed = apply_overrides(FULL, [tuple(override.split("="))])
    assert set(classed(changes(FULL, changed)).values()) == {mark}


def test_a_change_of_kind_compares_the_fields_that_both_kinds_have():
    new = BASE.replace(engine=c.VLLM(), judger=len)
    assert classed(changes(BASE, new)) == {
        "engine.kind": FREE,
        "engine.memory_fraction": FREE,
        "judger.kind": LEARNING,
        "judger.workers": FREE,
        "judger.timeout_s": FREE,
    }


def test_a_judgers_name_may_hold_dots():
    def by_source(workers):
        judgers = {"org/set.v1": c.MathJudger(workers=workers)}
        return BASE.replace(judger=c.SourceJudger(judgers=judgers))

    found = changes(by_source(1), by_source(2))
    assert classed(found) == {"judger.judgers.org/set.v1.workers": FREE}


def test_a_field_that_only_one_release_has_takes_its_sections_mark():
    old = json.loads(settings(BASE).text)
    old["experiment"]["resources"]["gone"] = old["experiment"]["loss"]["gone"] = 1
    del old["experiment"]["sampler"]["top_k"], old["experiment"]["sampler"]["top_p"]
    found = settings(BASE.replace(sampler=c.Sampler(top_k=5))).changes_since(old)
    assert classed(found) == {
        "resources.gone": FREE,
        "sampler.top_k": LEARNING,
        "loss.gone": REPLAYED,
    }


def test_other_data_alters_learning():
    found = settings(BASE, "other").changes_since(settings(BASE).record)
    assert classed(found) == {"the training data": LEARNING}


def test_callbacks_are_never_looked_at():
    class Secretive:
        def __call__(self, metrics): ...

        def __getattr__(self, name):
            raise AssertionError(name)

    with_callback = BASE.replace(callbacks=[Secretive()])
    assert settings(with_callback).text == settings(BASE).text
    assert changes(BASE, with_callback) == changes(with_callback, BASE) == []


@pytest.mark.parametrize("name", SOURCES)
def test_a_function_is_the_same_wherever_it_is_defined(name, define):
    assert len({define(SOURCES[name], place).text for place in PLACES}) == 1


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", SOURCES)
def test_changed_code_is_a_change(name, place, define):
    edited = define(SOURCES[name].replace("BONUS = 1", "BONUS = 2"), place)
    stored = define(SOURCES[name], "config").record
    assert set(classed(edited.changes_since(stored)).values()) == {LEARNING}
    stored["experiment"]["judger"]["function"] = STORED_BEFORE[name]
    assert set(classed(edited.changes_since(stored)).values()) == {LEARNING}


@pytest.mark.parametrize("name", SOURCES)
def test_an_older_releases_description_still_matches(name, define):
    stored = define(SOURCES[name], "config").record
    stored["experiment"]["judger"]["function"] = STORED_BEFORE[name]
    # The older digest took those stray globals in, so it matches only where they are the same.
    places = {"dunder": ["config"], "shadowing": ["config", "script", "module"]}.get(name, PLACES)
    for place in places:
        assert define(SOURCES[name], place).changes_since(stored) == []


def test_a_decorated_function_is_described(define):
    source = """
from functools import wraps
def logged(function): return wraps(function)(lambda *args: function(*args))
@logged
def judge(response, answer): return 1
"""
    assert define(source, "config").text == define(source, "notebook").text
    assert define(source, "config").text != define(source.replace("n 1", "n 2"), "config").text


COUNTERS = {
    "global": "calls = 0\ndef judge(r, a):\n    global calls\n    calls = calls + 1\n",
    "attribute": """
class Judge:
    def __init__(self): self.calls = 0
    def __call__(self, r, a): self.calls += 1
judge = Judge()
""",
}


@pytest.mark.parametrize("source", COUNTERS.values(), ids=COUNTERS)
def test_a_counter_that_a_judger_keeps_is_no_setting(define, source):
    assert define(source, "script").text == define(f"{source}judge('', '')", "script").text


@pytest.mark.parametrize("place", PLACES)
def test_a_lambda_is_told_from_the_rest_of_its_line(define, place):
    def stored(body="len(r)", before="0", after="0"):
        line = f"_, judge, _ = (lambda: {before}), (lambda r, a: {body}), (lambda: {after})\n"
        return define(line, place).text

    assert stored() == stored(before="100") == stored(after="1")
    assert len({stored(body) for body in ("len(r)", "1", "2", "r and a", "r or a")}) == 5


def test_a_decorators_argument_is_a_setting(define):
    source = """
import functools
def scaled(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*arguments): return factor * function(*arguments)
        return wrapper
    return decorate
def plain(response, answer): return 1
judge = scaled(2)(plain)
"""
    same, other = define(source, "script"), define(source.replace("(2)", "(3)"), "config")
    assert define(source, "config").text == same.text != other.text
