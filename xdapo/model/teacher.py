"""Finds a teacher, and refuses one that cannot score the student's tokens."""

import logging

from xdapo.config import Teacher
from xdapo.errors import InputError
from xdapo.model.hub import Commits
from xdapo.model.source import ModelSource, find_model

# Two tokenizers with the same tokens may still split a text differently.
_SAMPLE_TEXT = (
    "About 1,234.50 = \\frac{6}{7}?\n\n    def tab(x):\treturn 'It's naïve', \"数学\"  # 🙂"
)

log = logging.getLogger(__name__)


def find_teacher(
    name: str,
    config: Teacher,
    student: ModelSource,
    max_length: int,
    stop_ids: frozenset[int],
    needs_weights: bool,
    pinned: Commits,
) -> ModelSource:
    """Returns the checked model of the config section `name`, and loads none of its weights.

    `max_length` and `stop_ids` are those of the run's sequences, and `pinned` its commits.
    """
    try:
        teacher = find_model(config.as_model(), needs_weights, pinned=pinned)
    except InputError as error:
        raise InputError(f"{name}.path: {error}") from None
    if difference := _tokenizer_difference(student, teacher):
        raise InputError(
            f"the {name} {teacher.path} must have the tokenizer of {student.path}, since it scores "
            f"the very tokens that were sampled, but {difference}"
        )
    if teacher.max_positions and teacher.max_positions < max_length:
        raise InputError(
            f"the {name} reads at most {teacher.max_positions} tokens, but a prompt and its "
            f"response can have {max_length}: lower sampler.max_tokens or data.max_prompt_tokens"
        )
    if (end := teacher.tokenizer.eos_token_id) is not None and end not in stop_ids:
        log.warning(
            "the %s ends its responses with %r, so the model may learn never to stop: add that "
            "token to sampler.stop",
            name,
            teacher.decode([end]),
        )
    return teacher


def _tokenizer_difference(student: ModelSource, teacher: ModelSource) -> str | None:
    """Returns one way in which the teacher's tokenizer differs, or None if none is found."""
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if differing := ours.items() ^ theirs.items():
        token, _ = min(differing, key=lambda item: item[::-1])
        here, there = (f"id {ids[token]}" if token in ids else "no id" for ids in (ours, theirs))
        return f"the token {token!r} has {there} there, and {here} in the model's"
    splits = (
        m.tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False) for m in (student, teacher)
    )
    return None if next(splits) == next(splits) else "it splits the same text into other tokens"
