"""The comparison of kernels, the probe of the whole model, and what runs when either fails."""

import pytest
import reference
import torch
from tiny import FAST, PLAIN, UNEVEN, make_model
from training import batch, expected_gradient, experiment, make_worker, plain_varlen, train

from xdapo import config as c
from xdapo.engine.embedded import backend as embedded
from xdapo.engine.embedded.model_runner import FallbackRunner
from xdapo.errors import InputError
from xdapo.kernels import selection
from xdapo.kernels.catalog import Shapes
from xdapo.kernels.compare import compare
from xdapo.kernels.cpu import training
from xdapo.kernels.fallback import choose_path
from xdapo.kernels.selection import Check, Kernels, check_kernel, select_kernels
from xdapo.memory.shape import ModelShape
from xdapo.model import attention
from xdapo.model.probe import ProbeFailure
from xdapo.trainer.forward import Policy

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SHAPES = Shapes.of(make_model().config)


def one_element_off(x):
    return x.sin() + torch.nn.functional.one_hot(torch.tensor(7), len(x)) * 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fast", "ok"),
    [
        (lambda x: (x.double() - torch.pi / 2).cos().to(x.dtype), True),
        (lambda x: x.sin() * 1.03, False),
        (one_element_off, False),
        (lambda x: x.sin().detach() + (x - x.detach()), False),
        (lambda x: x.sin().masked_fill(x > 3, torch.nan), False),
        (lambda x: x.sin()[None], False),
    ],
    ids=["rounds_otherwise", "scaled", "one_element", "gradient_alone", "nan", "shape"],
)
def test_a_comparison_allows_rounding_and_nothing_more(fast, ok, dtype):
    x = torch.linspace(-4, 4, 100_000).to(dtype).requires_grad_()
    assert compare(fast, torch.sin, [x], dtype).ok == ok


def test_checks_leave_the_random_state_alone(fresh_checks):
    before = torch.get_rng_state()
    assert check_kernel("cpu_layers", SHAPES, CPU, torch.float32).ok
    assert torch.get_rng_state().equal(before)


def test_a_kernel_that_raises_gives_way_with_a_warning(monkeypatch, caplog, fresh_checks):
    monkeypatch.setattr(training, "fast_linear", lambda *_: 1 / 0)
    worker = make_worker(make_model(), experiment())
    assert worker.policy.packs_sequences and not worker.policy.kernels.names
    assert "cpu_layers kernel failed its check" in caplog.text and "ZeroDivision" in caplog.text


@pytest.mark.parametrize(
    ("mode", "device", "expected"),
    [
        ("auto", CPU, set()),
        ("auto", GPU, {"head", "rms_norm", "rotary", "swiglu"}),
        ("fused", CPU, {"head", "rms_norm", "rotary", "swiglu"}),
        ("plain", GPU, set()),
    ],
)
def test_kernels_are_fused_by_default_on_a_gpu_alone(mode, device, expected, monkeypatch):
    monkeypatch.setattr(selection, "check_kernel", lambda name, *_: Check(name, True, ""))
    assert select_kernels(make_model(), mode, device, torch.float32, ["head"]).names == expected


@pytest.mark.parametrize(
    ("installed", "working", "active"),
    [(True, {2, 3}, 3), (True, {2}, 2), (False, {2, 3}, 2), (True, set(), None)],
)
def test_the_newest_flash_attention_that_passes_is_used(installed, working, active, monkeypatch):
    """The versions are stand-ins, which keep flash attention's contract or break it."""
    version, run_check = [2], selection._run_check

    def varlen(*arguments, **options):
        return plain_varlen(*arguments, **options) * (1 if version[-1] in working else 1.2)

    monkeypatch.setattr(attention, "varlen_attn", varlen)
    monkeypatch.setattr(attention, "flash_enabled", set())
    monkeypatch.setattr(selection, "find_spec", lambda _: installed)
    monkeypatch.setattr(selection, "_run_check", lambda n, s, _, t: run_check(n, s, CPU, t))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    registry = torch.nn.attention
    monkeypatch.setattr(registry, "activate_flash_attention_impl", lambda _: version.append(3))
    monkeypatch.setattr(registry, "restore_flash_attention_impl", version.pop)
    selection.enable_flash_attention.__wrapped__(SHAPES, GPU, torch.bfloat16)
    assert (version[-1] if attention._has_flash(GPU, torch.bfloat16) else None) == active


def test_plain_kernels_leave_flash_attention_3_alone(monkeypatch):
    monkeypatch.setattr(
        selection, "enable_flash_attention", selection.enable_flash_attention.__wrapped__
    )
    monkeypatch.setattr(selection, "find_spec", lambda _: True)
    monkeypatch.setattr(selection, "_run_check", lambda name, *_: Check(name, False, "it is wrong"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(attention, "flash_enabled", set())
    activated = []
    monkeypatch.setattr(torch.nn.attention, "activate_flash_attention_impl", activated.append)
    kernels = select_kernels(make_model(), "plain", GPU, torch.bfloat16, [])
    assert not activated
    assert kernels.fell_back  # masked attention takes more memory, so all layers are checkpointed


@pytest.mark.parametrize("name", UNEVEN)
def test_keys_of_uneven_shapes_train_packed_and_are_known_to_the_engine(name, monkeypatch, caplog):
    def varlen(query, key, value, *arguments, **options):
        assert key.shape == value.shape, "as flash attention does"
        return plain_varlen(query, key, value, *arguments, **options)

    def on_gpu(user, probe, kernels, _, allowed):
        return choose_path(user, probe, kernels, GPU, allowed)

    monkeypatch.setattr(attention, "varlen_attn", varlen)
    monkeypatch.setattr(attention, "flash_enabled", {("cpu", torch.float32)})
    monkeypatch.setattr(embedded, "choose_path", on_gpu)
    model = make_model(name)
    groups = batch(model)
    worker, _, [(_, gradient)] = train(model, experiment(), groups)
    expected, _ = expected_gradient(make_model(name), experiment(), groups)
    assert worker.policy.packs_sequences and reference.relative_error(gradient, expected) < 1e-4
    assert isinstance(
        embedded.choose_model_runner(make_model(name), c.Embedded(), 64), FallbackRunner
    )
    assert "do not all have one shape" in caplog.text
    assert ModelShape.from_model(model).head_size >= 32


@pytest.mark.parametrize("name", FAST)
def test_the_probe_passes_in_bf16_however_large_the_logits(name):
    model = make_model(name, num_hidden_layers=2, initializer_range=0.5).bfloat16()
    model.model.norm.weight.data *= 20  # rounding alone now moves log-probs by more than 0.15
    assert Policy(model, c.PolicyLoss(), 64).probe(Kernels()) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_sees_wrong_attention_as_a_surprise(dtype, monkeypatch):
    gather = attention.Segments._gather
    monkeypatch.setattr(attention.Segments, "_gather", lambda s, k, v: gather(s, k.roll(1, 0), v))
    failure = Policy(make_model().to(dtype), c.PolicyLoss(), 64).probe(Kernels())
    assert "log-probs differ" in failure.cause and not failure.is_known


@pytest.mark.parametrize("name", PLAIN)
def test_architectures_that_need_the_fallback_are_known(name):
    assert Policy(make_model(name).bfloat16(), c.PolicyLoss(), 64).probe(Kernels()).is_known


@pytest.mark.parametrize(
    ("device", "is_known", "allowed"), [(GPU, True, False), (GPU, False, True), (CPU, False, False)]
)
def test_the_fallback_comes_with_a_notice(device, is_known, allowed, caplog):
    failure = ProbeFailure("it is odd", is_known)
    path = choose_path("trainer", lambda _: failure, Kernels(frozenset({"head"})), device, allowed)
    assert path == (False, Kernels(fell_back=True))
    assert "one sequence at a time, which is slower: it is odd" in caplog.text


def test_a_surprise_on_a_gpu_is_an_error_that_names_the_way_out():
    with pytest.raises(InputError, match=r"it is odd.*xdapo doctor.*model\.allow_fallback"):
        choose_path("engine", lambda _: ProbeFailure("it is odd", False), Kernels(), GPU, False)


def test_a_failure_on_another_rank_is_one_on_this_rank_too():
    with pytest.raises(InputError, match="another rank"):
        choose_path("trainer", lambda _: None, Kernels(), GPU, False, lambda _: True)
