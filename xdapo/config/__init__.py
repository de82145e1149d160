"""The classes that an experiment is written with: `from xdapo import config as c`.

Each is a frozen pydantic model, which `help()` describes field by field. Read experiment.py first:
`Experiment` holds all the other sections. loading.py runs a config file, overrides.py applies
`key=value` arguments, and resuming.py says which fields may change when a run is resumed.
"""

from xdapo.config.adaptive import Augmentation, Curriculum, TemperatureControl
from xdapo.config.agents import Agent, Dialogue, Environment, Tools
from xdapo.config.checkpoint import Checkpoint
from xdapo.config.data import Data, Source
from xdapo.config.engine import VLLM, Embedded
from xdapo.config.experiment import Experiment
from xdapo.config.judging import (
    FunctionJudger,
    GroupJudger,
    MathJudger,
    SourceJudger,
    StrictJudger,
    StyleJudger,
    TRLJudger,
    VerlJudger,
    WeightedJudger,
)
from xdapo.config.loss import Critic, PolicyLoss
from xdapo.config.model import LoRA, Model
from xdapo.config.reporting import EvalSet, Evaluator, Trackers
from xdapo.config.resources import Resources
from xdapo.config.rollout import DynamicSampling, Overlong, Sampler
from xdapo.config.schedule import Colocated, Disaggregated, Synchronous
from xdapo.config.sizes import by_size
from xdapo.config.teacher import Teacher
from xdapo.config.trainer import Trainer

__all__ = [
    "VLLM",
    "Agent",
    "Augmentation",
    "Checkpoint",
    "Colocated",
    "Critic",
    "Curriculum",
    "Data",
    "Dialogue",
    "Disaggregated",
    "DynamicSampling",
    "Embedded",
    "Environment",
    "EvalSet",
    "Evaluator",
    "Experiment",
    "FunctionJudger",
    "GroupJudger",
    "LoRA",
    "MathJudger",
    "Model",
    "Overlong",
    "PolicyLoss",
    "Resources",
    "Sampler",
    "Source",
    "SourceJudger",
    "StrictJudger",
    "StyleJudger",
    "Synchronous",
    "TRLJudger",
    "Teacher",
    "TemperatureControl",
    "Tools",
    "Trackers",
    "Trainer",
    "VerlJudger",
    "WeightedJudger",
    "by_size",
]
