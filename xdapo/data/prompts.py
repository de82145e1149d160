"""Turns a problem's messages into the token ids that the model is prompted with."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from xdapo.config import Data
from xdapo.errors import InputError
from xdapo.rollout import Problem

log = logging.getLogger(__name__)


class Prompter:
    def __init__(self, config: Data, tokenizer: Any) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._template = _chat_template(config, tokenizer)

    def render(self, problem: Problem) -> str:
        if self._template is None:
            return "\n\n".join(message["content"] for message in problem.messages)
        try:
            text: str = self._tokenizer.apply_chat_template(
                problem.messages,
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
                **self._config.template_kwargs,
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template fails on problem {problem.id}: {error}") from None
        return text

    def tokenize(self, problems: list[Problem], source: str) -> list[Problem]:
        """The problems with their prompts. One that is too long is dropped, never cut."""
        limit = self._config.max_prompt_tokens
        # A chat template writes its own special tokens; plain text needs the tokenizer's.
        prompts = self._tokenizer(
            [self.render(problem) for problem in problems],
            add_special_tokens=self._template is None,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        if not all(prompts):
            raise InputError(f"{source}: a prompt comes out empty; check data.chat_template")
        kept = [
            replace(problem, prompt=np.array(ids, np.int32))
            for problem, ids in zip(problems, prompts, strict=True)
            if len(ids) <= limit
        ]
        if not kept:
            raise InputError(
                f"{source}: every prompt is longer than data.max_prompt_tokens ({limit}); "
                f"the shortest has {min(map(len, prompts))} tokens"
            )
        if dropped := len(problems) - len(kept):
            log.warning(
                "%s: dropped %d of %d prompts that are longer than data.max_prompt_tokens (%d)",
                source,
                dropped,
                len(problems),
                limit,
            )
        return kept


def _chat_template(config: Data, tokenizer: Any) -> str | None:
    if config.chat_template is None:
        return None
    template: str
    if config.chat_template == "model":
        if not tokenizer.chat_template:
            raise InputError(
                "the model has no chat template: set data.chat_template=none to prompt a base "
                "model with plain text, or name a Jinja file"
            )
        template = tokenizer.get_chat_template()
    else:
        try:
            template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read data.chat_template: {error}") from None
    for name in config.template_kwargs:
        if name not in template:
            raise InputError(
                f"data.template_kwargs sets {name}, which the chat template never reads"
            )
    return template
