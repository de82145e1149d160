"""Explains, from what a run has saved, why it ended with nothing learnt."""

import json

from xdapo.checkpoint.folder import RunFolder


def why_no_update(folder: RunFolder, has_teacher: bool) -> str:
    """Returns the cause of a run in which no update had a gradient."""
    # An update that is skipped because all of it is masked out has no packs.
    if any(row.get("train/skipped_updates") and row["train/packs"] for row in folder.rows):
        return "its gradients were not finite. Check the loss, and the scale of the rewards"
    if count := sum(row.get("rollout/judger_errors") or 0 for row in folder.rows):
        return (
            f"no group had two different rewards, and the judger failed on {count} responses, "
            f"first with {_first_error(folder)}"
        )
    if has_teacher:
        return "the teacher gave the model's own log-probs, or every response was masked out"
    return (
        "in every group the responses had equal rewards or were masked out. The saved samples "
        "show them"
    )


def _first_error(folder: RunFolder) -> str:
    for path in sorted(folder.path.glob("samples/step-*.jsonl")):
        for line in path.read_bytes().splitlines():
            if error := json.loads(line)["error"]:
                return str(error)
    return "an error that is not in the saved samples"
