"""dapo_math_async.py with engines on devices of their own, which generate while the others train.

    python -m xdapo.launch configs/dapo_math_disaggregated.py [key=value ...]

It needs at least two devices; the small size takes two CPU cores or GPUs.
"""

import runpy
from pathlib import Path

from xdapo import config as c

base = runpy.run_path(str(Path(__file__).with_name("dapo_math_async.py")))

# About a third of the devices train, or more if the model needs them.
# Nearly four batches are in flight, so no engine runs dry.
full = base["full"].replace(
    name="dapo_math_disaggregated", schedule=c.Disaggregated(oversample=2.7, max_staleness=3)
)

small = base["small"].replace(
    name=full.name,
    resources=base["small"].resources.replace(workers_per_node=2),
    schedule=c.Disaggregated(oversample=1.0, max_staleness=2),
)

experiment = c.by_size(full=full, small=small)
