"""Which devices train and which generate."""

import re

import pytest
from project import CONFIGS

from xdapo.config.loading import load_experiment
from xdapo.errors import InputError
from xdapo.resources.placement import place


@pytest.fixture(autouse=True)
def full_size(monkeypatch):
    monkeypatch.setenv("SIZE", "full")


def placed(overrides, name="dapo_math_async"):
    return place(load_experiment(CONFIGS / f"{name}.py", overrides.split()), gpus=8)


def test_colocated_engines_take_weights_from_the_ranks_on_their_own_devices():
    placement = placed("resources.nodes=2 engine=vllm engine.tensor_parallel=4")
    assert (placement.trainers, placement.is_colocated) == (16, True)
    assert placement.engines == [range(start, start + 4) for start in (0, 4, 8, 12)]
    assert [placement.sender_to(device) for device in range(16)] == list(range(16))


@pytest.mark.parametrize(
    ("overrides", "trainers", "engines"),
    [
        ("", 3, 5),
        ("resources.nodes=16", 43, 85),
        (
            "resources.nodes=16 trainer.sequence_parallel=4 engine=vllm engine.tensor_parallel=8",
            40,
            11,
        ),
        ("schedule.trainers=4", 4, 4),
    ],
)
def test_about_a_third_of_the_devices_train_when_disaggregated(overrides, trainers, engines):
    placement = placed(overrides, "dapo_math_disaggregated")
    assert (placement.trainers, len(placement.engines)) == (trainers, engines)
    used = [*range(trainers), *(device for engine in placement.engines for device in engine)]
    assert used == list(range(placement.nodes * 8))


def test_the_one_gpu_config_needs_ray_only_for_vllm():
    assert not placed("engine=embedded", "dapo_math_one_gpu").on_ray
    assert placed("engine=vllm", "dapo_math_one_gpu").on_ray


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("engine=vllm engine.tensor_parallel=16", "must divide resources.workers_per_node (8)"),
        (
            "engine=vllm engine.tensor_parallel=4 engine.expert_parallel=2",
            "equal to tensor_parallel",
        ),
        ("engine=vllm engine.args.dtype=half", "args cannot set dtype"),
        ("engine=vllm sampler.temperature=0.6 sampler.top_p=0.9", "loss.tis_cap=none"),
        ("trainer.sequence_parallel=3", "must divide the 8 devices that train"),
        ("schedule=disaggregated schedule.trainers=8", "at least 1 more to generate"),
        (
            "schedule=disaggregated schedule.trainers=3 engine=vllm engine.tensor_parallel=2",
            "must divide schedule.trainers (3)",
        ),
    ],
)
def test_sizes_that_do_not_fit_are_refused(overrides, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        placed(overrides)
