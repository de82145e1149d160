"""Checks and prepares all that it can before any weights load, so that a mistake is told early."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from xdapo.algo.terms import advantage_terms, frozen_models
from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.origin import Origin, find_origin
from xdapo.checkpoint.resume_point import ResumePoint, prepare_resume, saved_steps
from xdapo.checkpoint.settings import Settings
from xdapo.config import VLLM, Experiment
from xdapo.data.adaptive.curriculum import stated_difficulties
from xdapo.data.chat_template import exported_chat_template
from xdapo.data.corpus import read_sources
from xdapo.data.resting import report_pass_rates
from xdapo.errors import InputError
from xdapo.memory.auto import ASSUMED_GPU_GB, chosen_settings, resolve_settings
from xdapo.memory.estimate import MemoryInputs, estimate_memory
from xdapo.memory.limits import check_memory
from xdapo.memory.shape import ModelShape
from xdapo.model.fit import check_frozen_model_fits, check_model_fits
from xdapo.model.source import find_model
from xdapo.model.teacher import find_teacher
from xdapo.monitor.trackers import check_trackers
from xdapo.orchestrator.first_day import find_first_day
from xdapo.orchestrator.runtime import join_cluster
from xdapo.orchestrator.task import TaskSetup
from xdapo.resources.gpu import Gpu
from xdapo.resources.hardware import assume_hardware, choose_hardware
from xdapo.resources.placement import place
from xdapo.resources.spec import RuntimeSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready for `loop.train_run`: its folder is locked and its cluster joined."""

    spec: RuntimeSpec
    task: TaskSetup
    folder: RunFolder
    resume_point: ResumePoint | None  # None: the run is finished already
    find_resume_point: Callable[..., ResumePoint | None]  # again, given `damaged` checkpoints
    resources: ExitStack  # closing it leaves the cluster and unlocks the folder


def open_run(experiment: Experiment, accept_changes: bool, replay: bool) -> PreparedRun:
    """Checks the experiment, takes its run folder, and finds where in it to go on from."""
    folder = RunFolder(experiment)
    folder.stored_config()  # a folder that cannot be used is refused before the slow checks
    origin = find_origin(experiment)
    spec, task = prepare(experiment, origin=origin)
    if spec.hardware.device.type == "cuda":  # a run that has made a step has shown that it fits
        check_fits_memory(experiment, spec, may_refuse=not saved_steps(folder.path))
    commits = {pin: commit for model in spec.models for pin, commit in model.commits.items()}
    with ExitStack() as resources:
        folder.open()
        resources.callback(folder.close)
        log.info("run folder: %s", folder.path)
        # The cluster first: other nodes give up on it sooner than a large model is downloaded.
        resources.enter_context(join_cluster(spec))
        find_resume_point = partial(
            prepare_resume,
            folder,
            experiment,
            Settings(experiment, task.corpus.digest, task.corpus.train),
            replace(origin, time=task.now, commits=origin.commits | commits),
            total_draws=task.build_sampler().total_turns if experiment.epochs else None,
            accept_changes=accept_changes,
            replay=replay,
            checks_files=not spec.placement.on_ray,
        )
        if resume_point := find_resume_point():
            fetch_weights(spec)
        return PreparedRun(spec, task, folder, resume_point, find_resume_point, resources.pop_all())


def prepare(
    experiment: Experiment,
    trains: bool = True,
    gpu: Gpu | None = None,
    origin: Origin | None = None,
) -> tuple[RuntimeSpec, TaskSetup]:
    """Checks the machine, the data and the model against the config, and loads no weights.

    With `gpu`, the result describes a run on GPUs of that size elsewhere, and cannot be started.
    """
    if trains:
        check_trackers(experiment.trackers)
    hardware = assume_hardware(experiment, gpu) if gpu else choose_hardware(experiment)
    origin = origin or find_origin(experiment)
    sources = read_sources(experiment, trains, is_legacy=origin.has_legacy_reading)
    model = find_model(experiment.model, not gpu, origin.uses_adapter_tokenizer, origin.commits)
    model = replace(model, chat_template=exported_chat_template(experiment.data, model.tokenizer))
    check_model_fits(experiment, model, hardware.device)
    lora = experiment.model.lora
    if trains and model.adapter and lora and lora.export == "adapter":
        raise InputError(
            f"{model.adapter} is an adapter itself, so model.lora.export must be merged"
        )
    now = origin.time
    if now is None and origin.run:
        now = find_first_day(origin.run, experiment, model)
    task = TaskSetup(experiment, model, sources, now, origin.has_legacy_reading)
    frozen = {}
    if trains:
        stop_ids = task.decoder.stop_ids
        for name, config in frozen_models(advantage_terms(experiment)).items():
            frozen[name] = find_teacher(
                name, config, model, task.max_length, stop_ids, not gpu, origin.commits
            )
            check_frozen_model_fits(experiment, name, frozen[name])
        _check_training_settings(experiment, task)
    placement = place(experiment, hardware.gpus)
    spec = RuntimeSpec(experiment, model, hardware, placement, task.max_length, trains, frozen)
    dtype = str(hardware.dtype).removeprefix("torch.")
    log.info("model: %s, on %s in %s", model.path, hardware.device, dtype)
    for pin, commit in (item for source in spec.models for item in source.commits.items()):
        log.info("%s is at commit %s", pin, commit)
    if hardware.device.type == "cuda":
        spec = _fit_to_memory(spec)
    _log_summary(spec, task)
    return spec, task


def fetch_weights(spec: RuntimeSpec) -> None:
    """Downloads the weights of hub models: once for all processes, and with no time limit."""
    for model in spec.models:
        model.fetch_weights()


def memory_inputs(spec: RuntimeSpec) -> MemoryInputs:
    """Returns what the memory estimate needs to know beside the config."""
    return MemoryInputs(
        shape=ModelShape.from_model(spec.model.skeleton()),
        dtype=spec.hardware.dtype,
        max_length=spec.max_length,
        on_gpu=spec.hardware.device.type == "cuda",
        gpu=spec.hardware.gpu,
        gpus=spec.hardware.gpus,
        trains=spec.trains,
        loads_whole=not all(model.is_read_in_parts for model in spec.models),
        frozen_shapes={
            name: ModelShape.from_model(model.skeleton())
            for name, model in spec.frozen_models.items()
        },
    )


def check_fits_memory(requested: Experiment, spec: RuntimeSpec, may_refuse: bool) -> None:
    """Warns if the run is estimated not to fit, or refuses a GPU run that is far from fitting."""
    inputs = memory_inputs(spec)
    check_memory(estimate_memory(spec.experiment, inputs), requested, inputs, may_refuse)


def _fit_to_memory(spec: RuntimeSpec) -> RuntimeSpec:
    """Chooses a value for each setting that the config leaves to the GPU's memory."""
    resolved = resolve_settings(spec.experiment, memory_inputs(spec))
    chosen = chosen_settings(spec.experiment, resolved)
    if not spec.hardware.gpu:
        log.info("this machine has no GPU to go by, so the run's memory is not checked")
        if isinstance(resolved.engine, VLLM) and any(key.startswith("engine.") for key in chosen):
            log.info("vLLM is sized for GPUs of %d GB", ASSUMED_GPU_GB)
    if chosen:
        shown = " ".join(f"{field}={value}".lower() for field, value in chosen.items())
        log.info("chosen for memory: %s", shown)
    return replace(spec, experiment=resolved, placement=place(resolved, spec.hardware.gpus))


def _check_training_settings(experiment: Experiment, task: TaskSetup) -> None:
    """Refuses a curriculum with nothing to go by, and warns of settings that may surprise."""
    if experiment.curriculum:
        is_stated = stated_difficulties(experiment.curriculum, task.corpus.train)
        if not (is_stated or experiment.has_rewards):
            raise InputError(
                "with judger=None, a curriculum needs each problem's difficulty stated"
            )
        log.info("curriculum: by %s", "stated difficulty" if is_stated else "the results so far")
    has_baseline = experiment.loss.critic or experiment.loss.advantage == "batch"
    if experiment.has_episodes and experiment.sampler.samples == 1 and not has_baseline:
        log.warning("with sampler.samples=1 an episode's reward has no sibling to count against")
    if experiment.rests:
        report_pass_rates(task.corpus.train)
    model = experiment.model
    if model.config_overrides and model.lora and model.lora.export == "adapter":
        log.warning(
            "an exported adapter cannot hold model.config_overrides: set them again wherever it is "
            "loaded, or use model.lora.export=merged"
        )
    is_corrected = experiment.loss.tis_cap is not None or experiment.loss.old_logprobs == "engine"
    if experiment.engine.quantization and not is_corrected:
        log.warning("with loss.tis_cap=none, nothing corrects for the quantized rollouts")


def _log_summary(spec: RuntimeSpec, task: TaskSetup) -> None:
    for name, model in spec.frozen_models.items():
        log.info("%s: %s", name, model.path)
    if spec.placement.on_ray:
        log.info("on Ray, %s", spec.placement)
    if not spec.experiment.logprobs_are_comparable:
        log.warning("vLLM's log-probs include the sampler's cuts, so the mismatch is unmeasured")
    stops = (repr(spec.model.decode([token])) for token in sorted(task.decoder.stop_ids))
    log.info("stop tokens: %s", ", ".join(stops))
    corpus = task.corpus
    log.info("problems: %d to train on, %d held out", len(corpus.train), len(corpus.held_out))
