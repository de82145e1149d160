"""The embedded engine's paged KV cache: sharing, admission and preemption."""

import copy
import math
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from experts import own_routes
from generation import TOKENIZER, gaps, mixed_requests, request, run
from tiny import FAST, ids, make_model

from xdapo import config as c
from xdapo.engine.embedded import graphs, kv_cache, model_runner
from xdapo.engine.embedded.backend import choose_model_runner
from xdapo.engine.embedded.model_runner import PagedRunner
from xdapo.engine.embedded.pages import NULL_PAGE, PageTable
from xdapo.engine.embedded.scheduler import EmbeddedScheduler
from xdapo.engine.job import Job
from xdapo.engine.step_costs import StepCostRecorder
from xdapo.errors import RunError
from xdapo.model.backbone import key_shape
from xdapo.model.paged_attention import paged_attention

PAGE = 4


@pytest.fixture
def paged(monkeypatch):
    """Makes a scheduler on a device that has memory for so many pages, which start as NaN."""

    def make(model, pages, max_length=40, **options):
        layers, key = model.config.num_hidden_layers, math.prod(key_shape(model.config))
        page_bytes = 2 * layers * PAGE * key * model.dtype.itemsize
        monkeypatch.setattr(kv_cache, "_free_bytes", lambda _: (1 + pages) * page_bytes)
        runner = PagedRunner(model, 64, max_length, 1.0, page_size=PAGE, **options)
        runner.cache.tensor.fill_(torch.nan)
        return EmbeddedScheduler(runner, TOKENIZER.decode)

    return make


def long_requests():
    return [
        replace(item, sampling=replace(item.sampling, max_tokens=item.sampling.max_tokens + 11))
        for item in mixed_requests()
    ]


def steps(scheduler, jobs):
    """Yields after each step, with the jobs that the engine held in it."""
    arrivals = jobs
    while held := [job for job in jobs if not job.finish]:
        scheduler.step(arrivals)
        arrivals = []
        yield held


@pytest.mark.parametrize("seed", range(5))
def test_rows_keep_their_tokens_and_no_page_leaks_through_random_forks_and_drops(seed):
    rng, table = np.random.default_rng(seed), PageTable(30, PAGE, 400)
    memory, rows, refusals = np.full((31, PAGE), -1), [], 0
    for _ in range(300):
        if not rows or (table.free >= 9 and rng.random() < 0.3):
            start = rng.integers(2, size=rng.integers(1, 9)).tolist()
            new = [start + rng.integers(2, size=rng.integers(5)).tolist() for _ in range(3)]
            for row, slots in zip(new, table.add([ids(row) for row in new]), strict=True):
                memory.flat[slots] = row[len(row) - len(slots) :]
            rows += new
        parents = rng.integers(len(rows), size=rng.integers(1, 30)).tolist()
        while not table.can_decode(parents):
            refusals += 1
            with pytest.raises(AssertionError):  # it refuses only what really does not fit
                copy.deepcopy(table).advance(parents)
            if len(parents := parents[1:]) == 0:
                break
        if not parents:
            table.clear()
            rows = []
            continue
        sources, targets = table.advance(parents)
        assert not set(sources) & set(targets)
        memory[targets] = memory[sources]
        rows = [[*rows[parent], rng.integers(100)] for parent in parents]
        for row, pages in zip(rows, table.rows, strict=True):
            memory[pages[(len(row) - 1) // PAGE], (len(row) - 1) % PAGE] = row[-1]
        assert [len(row) for row in rows] == table.lengths.tolist()
        for row, pages in zip(rows, table.rows, strict=True):
            assert memory[pages].flatten()[: len(row)].tolist() == row
        assert table.free == 30 - len(set(table.rows.flat) - {NULL_PAGE})
    assert refusals and (memory[NULL_PAGE] == -1).all()


def test_pages_are_shared_only_after_the_same_beginning():
    table = PageTable(9, 2, 6)
    table.add([ids([1, 1, 5, 5, 7]), ids([2, 2, 5, 5]), ids([1, 1, 5, 5, 7, 8]), ids([1, 1])])
    assert table.rows.tolist() == [[1, 2, 3], [4, 5, 0], [1, 2, 6], [1, 0, 0]]


@pytest.mark.parametrize("resumed", [0, 1])
def test_siblings_hold_their_prompts_full_pages_once(paged, resumed, monkeypatch):
    monkeypatch.setattr(model_runner, "_PREFILL_TOKENS", 30)  # resumed, each has a pass of its own
    scheduler = paged(make_model(), 100)
    requests = [request(range(1, 23), [n] * resumed, seed=n, temperature=9.0) for n in range(6)]
    jobs = [Job(item) for item in requests]
    scheduler.step(jobs)
    scheduler.step([])
    assert scheduler._runner.cache.table.free == 100 - 22 // PAGE - 6
    assert np.abs(gaps(make_model(), jobs)).max() < 1e-4


def test_a_long_limit_does_not_keep_short_responses_waiting(paged):
    scheduler = paged(make_model(), 100, max_length=400)  # room for one row of the longest length
    jobs = [Job(request(seed=n, group=n // 4, max_tokens=396)) for n in range(32)]
    scheduler.step(jobs)
    assert all(job.ids for job in jobs)


def test_the_pool_is_no_larger_than_its_rows_can_fill(paged):
    assert paged(make_model(), 10**6, max_length=39)._runner.cache.table.total == 64 * 10


def test_the_least_cache_finishes_a_request_of_the_longest_length(paged):
    requests = [request(range(1, 38), seed=seed, max_tokens=3) for seed in range(3)]
    assert [len(job.ids) for job in run(paged(make_model(), 10), requests)] == [3, 3, 3]
    with pytest.raises(RunError, match="one request's KV cache"):
        paged(make_model(), 9)


@pytest.mark.parametrize("pages", [10, 17, 30])
@pytest.mark.parametrize("name", ["qwen2", "qwen3_mixed_sliding", "glm4_moe"])
def test_preemption_changes_no_token_and_no_logprob(paged, name, pages):
    roomy = run(paged(make_model(name), 1000), long_requests(), every=2)
    tight = run(paged(make_model(name), pages), long_requests(), every=2)
    assert any(job.num_recomputed for job in tight) and not any(job.num_recomputed for job in roomy)
    assert [job.ids for job in tight] == [job.ids for job in roomy]
    assert np.abs(gaps(make_model(name), tight + roomy)).max() < 2e-4


def test_a_job_has_the_experts_of_every_token_read_before_during_and_after_preemption(paged):
    pristine = make_model("qwen3_moe")
    jobs = [
        Job(replace(r, routes_from=len(r.prompt) + len(r.response) - 1 if len(r.response) else 0))
        for r in long_requests()
    ]
    interrupted = []  # what an interruption would return
    for _ in steps(paged(make_model("qwen3_moe"), 17, records_routes=True), jobs):
        interrupted += [(job, job.generation(0)) for job in jobs if job.is_preempted]
    assert interrupted
    expected = {job: own_routes(pristine, job.sequence()[:-1].tolist()) for job in jobs}
    for job, result in interrupted + [(job, job.generation(0)) for job in jobs]:
        read = len(job.request.prompt) + len(job.request.response) + len(result.ids) - 1
        own = expected[job][job.request.routes_from : read]
        assert np.array_equal(np.sort(result.routes), np.sort(own))


def test_admission_leaves_an_eighth_of_the_pages_for_running_rows_to_grow_into(paged):
    jobs = [Job(request([n + 1] * 15, group=n)) for n in range(8)]  # four pages each
    paged(make_model(), 32).step(jobs)
    assert [len(job.ids) for job in jobs] == [1] * 7 + [0]


def test_the_latest_group_is_preempted_whole_and_only_once(paged):
    options = {"max_tokens": 30, "temperature": 9.0}
    jobs = [Job(request(seed=n, group=n // 2, **options)) for n in range(6)]
    preempted = []
    for _ in steps(paged(make_model(), 36), jobs):
        now = [job.request.group for job in jobs if job.is_preempted]
        if preempted[-1:] != [now]:
            preempted.append(now)
    assert preempted == [[], [2, 2], []]


def test_the_cost_recorder_counts_a_preempted_job_as_waiting_and_its_return_as_a_prefill(paged):
    model, passes, cost_recorder = make_model(), [], StepCostRecorder()
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: passes.append(x[0].numel()))
    jobs = [Job(request([n + 1] * 4, seed=n, group=n, max_tokens=30)) for n in range(3)]
    for held in steps(paged(model, 18), jobs):
        cost_recorder.add(held, 1.0)
    assert [job.num_recomputed > 0 for job in jobs] == [False, False, True]
    assert cost_recorder.was_full and cost_recorder.most_running == 3
    _, generated, _, prefilled, _ = cost_recorder.gram_matrix[0]
    assert generated == 3 * 30
    assert prefilled == sum(tokens for tokens in passes if tokens > 3)


def test_the_spare_rows_of_a_graph_write_to_no_rows_page(paged, monkeypatch):
    monkeypatch.setattr(graphs, "capture", lambda call, _: call)
    scheduler = paged(make_model(), 30)
    scheduler._runner.uses_graphs = True
    assert np.abs(gaps(make_model(), run(scheduler, long_requests()))).max() < 2e-4
    assert scheduler._runner.cache.tensor[:, :, NULL_PAGE, 0].isfinite().all()
    assert not scheduler._runner._graphs.has_failed


def test_the_given_attention_and_layers_are_used_and_the_layers_made_again_after_a_release():
    model, calls = make_model(), []

    def attend(*arguments):
        calls.append("attend")
        return paged_attention(*arguments)

    def forwards():
        calls.append("made")
        return {model.model.norm: lambda x: calls.append("norm") or norm(x)}

    norm = model.model.norm.forward
    runner = PagedRunner(model, 4, 16, 1.0, attend=attend, forwards=forwards)
    scheduler = EmbeddedScheduler(runner, TOKENIZER.decode)
    for _ in range(2):
        calls.clear()
        run(scheduler, [request(max_tokens=2)])
        scheduler.clear()
        assert calls == ["made", "norm", "attend", "attend", "norm"]


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["qwen2", "qwen3_mixed_sliding"])
def test_the_engine_has_the_models_logprobs_through_the_kernel(paged, name, monkeypatch):
    kernel = import_module("xdapo.kernels.cuda.paged_attention")
    model = make_model(name).to("cuda" if torch.cuda.is_available() else "cpu")
    if model.device.type == "cpu":
        monkeypatch.setattr(graphs, "capture", lambda call, _: call)
        monkeypatch.setattr(kernel, "_MAX_SPLITS", 2)  # the interpreter is slow over empty ones
    scheduler = paged(model, 12, attend=kernel.paged_attention)
    scheduler._runner.uses_graphs = True
    options = {"max_tokens": 9, "temperature": 2.0}
    jobs = run(scheduler, [request(range(1, 6), seed=n, group=n // 3, **options) for n in range(5)])
    assert any(job.num_recomputed for job in jobs) and not scheduler._runner._graphs.has_failed
    assert np.abs(gaps(make_model(name), jobs)).max() < 2e-4


@pytest.mark.gpu
@pytest.mark.kernels
@pytest.mark.parametrize("name", FAST)
def test_on_cuda_the_kernel_turns_graphs_on_for_a_dense_model(name):
    pristine, model = make_model(name).cuda(), make_model(name).cuda().bfloat16()
    plain = c.Model(kernels="plain")
    assert not choose_model_runner(model, c.Embedded(), 64, model_config=plain).uses_graphs
    runner = choose_model_runner(model, c.Embedded(), 64)
    jobs = run(scheduler := EmbeddedScheduler(runner, TOKENIZER.decode), long_requests(), every=3)
    scheduler.clear()
    assert runner.uses_graphs == (name != "glm4_moe")
    assert np.abs(gaps(pristine, jobs)).mean() < 0.1
