"""The embedded engine against transformers' own forward pass."""

import asyncio
import copy
import threading
from collections import Counter
from contextlib import asynccontextmanager

import numpy as np
import pytest
import torch
from generation import PROMPT, TOKENIZER, gaps, mixed_requests, request, run
from tiny import ALL, EOS, FAST, VOCABULARY, ids, make_model, own_logprobs

from xdapo import config as c
from xdapo.engine.embedded import graphs, model_runner
from xdapo.engine.embedded.backend import choose_model_runner
from xdapo.engine.embedded.model_runner import PagedRunner
from xdapo.engine.embedded.scheduler import EmbeddedScheduler
from xdapo.engine.protocol import SamplingParams
from xdapo.engine.sampling import sample, uniform
from xdapo.engine.serving import ServingEngine
from xdapo.errors import RunError, StallError
from xdapo.types import FinishReason, Rollout
from xdapo.utils.threads import WorkThread


def make_scheduler(model, max_requests=64):
    return EmbeddedScheduler(
        choose_model_runner(model, c.Embedded(max_requests=max_requests), 128), TOKENIZER.decode
    )


@asynccontextmanager
async def serving(model, stall_s=60):
    thread = WorkThread("test")
    engine = ServingEngine(make_scheduler(model, max_requests=4), thread, stall_s)
    yield engine
    await engine.close()
    thread.close()


@pytest.mark.parametrize("name", ALL)
def test_logprobs_are_transformers_own(name):
    model = make_model(name)
    pristine = copy.deepcopy(model)
    runner = choose_model_runner(model, c.Embedded(max_requests=10), max_length=64)
    assert isinstance(runner, PagedRunner) == (name in FAST)
    jobs = run(EmbeddedScheduler(runner, TOKENIZER.decode), mixed_requests(), every=3)
    assert np.abs(gaps(pristine, jobs)).max() < 2e-4


@pytest.mark.parametrize("name", ["llama", "granite_scaled_logits", "gemma2_soft_caps"])
def test_a_window_in_the_config_counts_only_if_the_model_attends_by_it(name):
    model = make_model(name, sliding_window=11)  # longer than the probe; only Gemma has one
    pristine = copy.deepcopy(model)
    jobs = run(make_scheduler(model), mixed_requests(), every=3)
    assert np.abs(gaps(pristine, jobs)).max() < 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("name", FAST)
def test_logprobs_on_cuda_are_transformers_own(name, dtype, tolerance):
    pristine = make_model(name).cuda()
    runner = choose_model_runner(copy.deepcopy(pristine).to(dtype), c.Embedded(), max_length=64)
    assert isinstance(runner, PagedRunner)
    jobs = run(EmbeddedScheduler(runner, TOKENIZER.decode), mixed_requests(), every=3)
    assert np.abs(gaps(pristine, jobs)).mean() < tolerance


def test_a_model_that_needs_the_plain_path_says_why(caplog):
    choose_model_runner(make_model("qwen3_5_recurrent"), c.Embedded(), 64)
    assert "one sequence at a time" in caplog.text
    assert "recurrent layers" in caplog.text


def test_a_model_that_returns_no_cache_is_refused():
    model = make_model("granite_scaled_logits")
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits))
    with pytest.raises(RunError, match="returns no cache"):
        choose_model_runner(model, c.Embedded(), 64)


def test_greedy_decoding_is_that_of_generate():
    model = make_model("qwen2")
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    [job] = run(make_scheduler(model), [request(temperature=0.0, stop_ids=frozenset({EOS}))])
    assert job.ids == expected[0, len(PROMPT) :].tolist()


def test_batching_does_not_change_what_is_sampled():
    model = make_model()
    outputs = [
        [job.ids for job in run(make_scheduler(model, size), mixed_requests(), every)]
        for size, every in ((64, 0), (1, 0), (3, 0), (6, 2))
    ]
    assert all(output == outputs[0] for output in outputs)
    assert len({tuple(response[:5]) for response in outputs[0][:4]}) == 4


def test_a_groups_prompt_is_prefilled_once_and_finished_rows_leave_at_once():
    model, passes = make_model(), []
    scheduler = make_scheduler(model, max_requests=5)
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: passes.append(x[0].numel()))
    prompts = [list(range(1, 21)), list(range(31, 61))]
    requests = [
        request(
            prompt, seed=4 * group + sibling, group=group, max_tokens=2 + sibling, temperature=9.0
        )
        for group, prompt in enumerate(prompts)
        for sibling in range(4)
    ]
    run(scheduler, requests)
    assert passes == [20, 4, 3, 2, 1, 30, 4, 3, 2, 1]


@pytest.mark.parametrize("cut", [{"top_p": 0.8}, {"top_k": 3}])
def test_logprobs_are_taken_before_any_cut(cut):
    model = make_model()
    pristine = copy.deepcopy(model)
    jobs = run(make_scheduler(model), [request(seed=seed, **cut) for seed in range(4)])
    assert np.abs(gaps(pristine, jobs)).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 0, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 0, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 0, 3 / 7]),
        ({"stop_ids": frozenset({1})}, [1 / 6, 0, 0, 2 / 6, 3 / 6]),
    ],
)
def test_tokens_are_drawn_with_the_right_frequencies(options, expected):
    draws = [uniform(seed, position) for seed in range(200) for position in range(100)]
    logits = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log().expand(len(draws), 5)
    counts = Counter(
        sample(logits, draws, SamplingParams(1, **options), may_stop=False)[0].tolist()
    )
    assert [counts[token] / len(draws) for token in range(5)] == pytest.approx(expected, abs=0.012)
    assert set(counts) == {token for token in range(5) if expected[token]}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_token_beside_an_overwhelming_stop_token_has_its_true_logprob(temperature):
    sampling = SamplingParams(1, temperature, stop_ids=frozenset({0}))
    tokens, logprobs = sample(torch.tensor([[300.0, 0, -90]]), [0.5], sampling, may_stop=False)
    assert (tokens.item(), logprobs.item()) == (1, -300)


def test_any_stop_id_ends_a_response_and_is_part_of_it_even_at_the_limit():
    scheduler = make_scheduler(make_model())
    [free] = run(scheduler, [request(max_tokens=8)])
    assert (free.finish, len(set(free.ids))) == (FinishReason.LENGTH, 8)
    for place in (2, 7):
        [job] = run(
            scheduler, [request(max_tokens=8, stop_ids=frozenset({free.ids[7], free.ids[place]}))]
        )
        assert (job.finish, job.ids) == (FinishReason.STOP, free.ids[: place + 1])
        assert len(job.logprobs) == place + 1


def test_min_tokens_holds_the_stop_back():
    stops = frozenset(range(0, VOCABULARY - 3))
    requests = [request(seed=seed, stop_ids=stops, min_tokens=4) for seed in range(8)]
    jobs = run(make_scheduler(make_model()), requests)
    assert min(len(job.ids) for job in jobs) == 5


@pytest.mark.parametrize("resumed", [0, 5])
def test_a_stop_string_is_found_across_tokens_and_across_an_interruption(resumed):
    model = make_model()
    [free] = run(make_scheduler(model), [request()])

    def decode(tokens):
        return "".join(chr(0x100 + token) for token in tokens)

    scheduler = EmbeddedScheduler(choose_model_runner(model, c.Embedded(), 32), decode)
    stops = ("never", decode(free.ids[3:6]))
    [job] = run(scheduler, [request(response=free.ids[:resumed], stop_strings=stops)])
    assert (job.finish, job.ids) == (FinishReason.STOP, free.ids[resumed:6])


async def interrupted_after(engine, model, item, tokens):
    """Interrupts while the forward pass that makes the last of `tokens` tokens is under way."""
    loop, reached, go_on, passes = (
        asyncio.get_running_loop(),
        asyncio.Event(),
        threading.Event(),
        [],
    )

    def count(*_):
        passes.append(1)
        if len(passes) == tokens:
            loop.call_soon_threadsafe(reached.set)
            go_on.wait(30)

    with model.get_input_embeddings().register_forward_hook(count):
        task = asyncio.create_task(engine.generate(item))
        await (reached.wait() if tokens else asyncio.sleep(0))
        loop.call_soon(go_on.set)
        await engine.interrupt()
        return await task


async def test_a_rollout_interrupted_at_0_60_and_99_of_100_tokens_is_the_unbroken_one():
    model = make_model()
    async with serving(model) as engine:
        unbroken = await engine.generate(request(max_tokens=100))
        rollout = Rollout(seed=0, temperature=1.0)
        for version, total in enumerate((0, 60, 99), start=1):
            item = request(response=rollout.ids, max_tokens=100)
            rollout.extend(await interrupted_after(engine, model, item, total - len(rollout.ids)))
            assert (len(rollout.ids), rollout.finish) == (total, None)
            await engine.begin_version(version)
        rollout.extend(await engine.generate(request(response=rollout.ids, max_tokens=100)))
    assert rollout.finish is FinishReason.LENGTH
    assert rollout.ids.tolist() == unbroken.ids.tolist()
    assert rollout.logprobs == pytest.approx(unbroken.logprobs, abs=1e-4)
    assert rollout.versions == [(1, 60), (2, 39), (3, 1)]
    assert len(rollout.mask) == len(rollout.token_versions()) == 100


async def test_after_a_load_nothing_of_the_old_weights_is_used():
    model, other = make_model(), make_model(seed=1)
    async with serving(model) as engine:
        first = await interrupted_after(engine, model, request(), 5)
        model.load_state_dict(other.state_dict())
        await engine.begin_version(1)
        for response in ([], first.ids.tolist()):
            result = await engine.generate(request(response=response))
            expected = own_logprobs(other, PROMPT + response, result.ids)
            assert result.logprobs == pytest.approx(expected, abs=1e-4)
            assert result.version == 1


@pytest.mark.parametrize(
    "response",
    [
        TOKENIZER.convert_tokens_to_ids(["a", "b"]),  # the tokenizer would merge these
        TOKENIZER.encode("é")[:1],  # half a character
        [VOCABULARY - 1],  # in the padded part of the vocabulary
    ],
)
def test_a_rollout_resumes_from_its_own_ids_whatever_text_they_make(response):
    model = make_model()
    pristine = copy.deepcopy(model)
    jobs = run(make_scheduler(model), [request(response=response)])
    assert np.abs(gaps(pristine, jobs)).max() < 1e-4


async def test_a_failed_step_returns_the_tokens_so_far_and_the_engine_goes_on():
    model, passes = make_model(), []

    def fail_once(*_):
        passes.append(1)
        if len(passes) == 4:
            raise RuntimeError("lost the device")

    async with serving(model) as engine:
        whole = await engine.generate(request())
        model.model.layers[1].register_forward_hook(fail_once)
        broken = await engine.generate(request())
        rest = await engine.generate(request(response=broken.ids))
    assert (len(broken.ids), broken.error) == (3, "RuntimeError: lost the device")
    assert [*broken.ids, *rest.ids] == whole.ids.tolist()


async def test_a_stalled_step_trips_the_watchdog():
    model, released = make_model(), threading.Event()
    async with serving(model, stall_s=0.05) as engine:
        model.model.layers[0].register_forward_hook(lambda *_: released.wait(30) and None)
        with pytest.raises(StallError, match=r"engine\.stall_s"):
            await engine.generate(request())
        released.set()


def test_a_cache_that_cannot_hold_one_request_is_an_error():
    with pytest.raises(RunError, match=r"engine\.memory_fraction"):
        PagedRunner(make_model(), 4, 10**12, 0.5).prefill([ids(PROMPT)])


def test_long_resumed_siblings_are_prefilled_in_passes_of_bounded_size(monkeypatch):
    monkeypatch.setattr(model_runner, "_PREFILL_TOKENS", 50)
    model, passes = make_model(), []
    pristine, scheduler = copy.deepcopy(model), make_scheduler(model)
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: passes.append(x[0].numel()))
    jobs = run(scheduler, [request(response=[n] * 20, max_tokens=22) for n in range(10, 16)])
    assert passes == [44, 44, 44, 6]
    assert np.abs(gaps(pristine, jobs)).max() < 1e-4


@pytest.mark.parametrize("name", ["qwen2", "qwen3_mixed_sliding"])
def test_graphed_steps_of_rounded_sizes_give_the_models_logprobs(name, monkeypatch):
    """A CPU has no graphs, so there a replay is the captured call again, on its own tensors."""
    monkeypatch.setattr(graphs, "capture", lambda call, _: call)
    scheduler = make_scheduler(make_model(name), max_requests=11)
    scheduler._runner.uses_graphs = True
    jobs = run(scheduler, mixed_requests(), every=2)
    assert np.abs(gaps(make_model(name), jobs)).max() < 1e-3
    assert not scheduler._runner._graphs.has_failed
    assert {6, 11} < set(scheduler._runner._graphs._replays) <= {1, 2, 3, 4, 6, 8, 11}


def test_a_graph_with_a_wrong_result_is_given_up_for_good(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "capture", lambda call, _: lambda: call() + 1)
    scheduler = make_scheduler(make_model())
    scheduler._runner.uses_graphs = True
    for _ in range(2):
        assert np.abs(gaps(make_model(), run(scheduler, mixed_requests()))).max() < 1e-4
        scheduler.clear()
    assert caplog.text.count("without CUDA graphs") == 1
