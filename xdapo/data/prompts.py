"""Turns a problem's messages into the token ids that the model is prompted with."""

import logging
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import TemplateError

from xdapo.config import Data
from xdapo.data.chat_template import read_chat_template, reads_clock, with_clock_stopped
from xdapo.errors import InputError
from xdapo.types import Ids, Messages, Problem

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PLACEHOLDER = "xdapo0turn"
_BATCH_PROMPTS = 512  # a tokenizer's output is many times the size of the ids

log = logging.getLogger(__name__)


class Renderer:
    """Renders messages with the chat template, and tokenizes them.

    A problem's prompt shows tools either through `instruct`, which adds their description to its
    messages, or through the template, which gets `tools`. A template that reads the clock gets
    `now`, so that a prompt is the same whenever it is rendered.
    """

    def __init__(
        self,
        config: Data,
        tokenizer: "PreTrainedTokenizerBase",
        instruct: Callable[[Messages], Messages] | None = None,
        now: datetime | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> None:
        self._config = config
        self.tokenizer = tokenizer
        self._instruct = instruct
        self._tools = tools
        self._template = read_chat_template(config, tokenizer)
        self._arguments = config.template_kwargs
        if now and self._template and reads_clock(self._template):
            self._template, self._arguments = with_clock_stopped(
                self._template, self._arguments, now
            )

    @property
    def has_template(self) -> bool:
        """Whether prompts are made by a chat template, and are not plain text."""
        return self._template is not None

    def render(self, problem: Problem) -> str:
        """Returns the problem's prompt as text."""
        messages = self._instruct(problem.messages) if self._instruct else problem.messages
        return self.render_messages(messages, self._tools, what=f"problem {problem.id}")

    def render_messages(
        self,
        messages: Messages,
        tools: list[dict[str, Any]] | None = None,
        opens_turn: bool = True,
        what: str = "a conversation",
    ) -> str:
        """Returns a conversation as text. `what` names it in an error."""
        if self._template is None:
            return "\n\n".join(message["content"] for message in messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                add_generation_prompt=opens_turn,
                tokenize=False,
                **(self._arguments | {"tools": tools} if tools else self._arguments),
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template fails on {what}: {error}") from None
        return text

    def end_of_turn(self) -> str:
        """Returns the text that the chat template puts after an answer, or "" if it shows none."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            text = self.render_messages(turns, opens_turn=False)
        except InputError:  # a template may be made for prompts alone
            return ""
        return text.partition(_PLACEHOLDER)[2]

    def tokenize(self, problems: list[Problem], source: str) -> list[Problem]:
        """Returns the problems with their prompts. One that is too long is dropped, never cut."""
        limit = self._config.max_prompt_tokens
        prompts = [
            prompt
            for start in range(0, len(problems), _BATCH_PROMPTS)
            for prompt in self.encode(problems[start : start + _BATCH_PROMPTS])
        ]
        if not all(map(len, prompts)):
            raise InputError(f"{source}: a prompt comes out empty; check data.chat_template")
        kept = [
            replace(problem, prompt=ids)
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

    def encode(self, problems: list[Problem]) -> list[Ids]:
        """Returns each prompt's token ids. Of one far over the limit, it returns only the start."""
        limit = self._config.max_prompt_tokens
        texts = [self.render(problem) for problem in problems]
        # Megabytes of text cost a tokenizer gigabytes, so a text's start is tried first.
        enough = max(16 * limit, 10_000)
        starts = self._ids([text[:enough] for text in texts])
        return [
            ids if len(text) <= enough or len(ids) > 2 * limit else self._ids([text])[0]
            for text, ids in zip(texts, starts, strict=True)
        ]

    def _ids(self, texts: list[str]) -> list[Ids]:
        # A chat template writes its own special tokens; plain text needs the tokenizer's.
        encoded = self.tokenizer(
            texts,
            add_special_tokens=self._template is None,
            return_attention_mask=False,
            verbose=False,
        )
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]]
