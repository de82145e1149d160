"""test this machine: its driver, kernels, gradients, engine, memory and speed"""

import os
import sys
from argparse import ArgumentParser, Namespace

from xdapo.cli.common import print_line
from xdapo.errors import RunError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: Namespace) -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler prints into the report
    import transformers  # it is slow to import, as torch is

    from xdapo.doctor.checks import run_checks
    from xdapo.doctor.machine import find_target

    transformers.logging.disable_progress_bar()
    target, checks = find_target(), []
    table = sys.stderr if arguments.json else sys.stdout
    print(f"device: {target.name}", file=table, flush=True)
    for check in run_checks(target):
        checks.append(check)
        verdict = "ok" if check.ok else "FAILED"
        print(f"{verdict:7}{check.name:24}{check.detail}", file=table, flush=True)
    failed = [check.name for check in checks if not check.ok]
    if arguments.json:
        rows = [check._asdict() for check in checks]
        print_line({"ok": not failed, "device": target.name, "checks": rows})
    if failed:
        raise RunError(f"{len(failed)} of {len(checks)} checks failed: {', '.join(failed)}")
