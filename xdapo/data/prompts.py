"""Turns a problem's messages into the token ids that the model is prompted with."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import TemplateError

from xdapo.config import Data
from xdapo.data.chat_template import read_chat_template, reads_clock, with_clock_stopped
from xdapo.data.messages import with_parsed_arguments
from xdapo.data.prompt_checks import warn_of_markup, warn_of_unshown_calls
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
    `now`, so that a prompt is the same whenever it is rendered. With `is_legacy` a BOS in a
    question is doubled, as in the run that is being resumed.
    """

    def __init__(
        self,
        config: Data,
        tokenizer: "PreTrainedTokenizerBase",
        instruct: Callable[[Messages], Messages] | None = None,
        now: datetime | None = None,
        tools: list[dict[str, Any]] | None = None,
        is_legacy: bool = False,
    ) -> None:
        self._is_legacy = is_legacy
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
        return self.render_prompt(problem.messages, self._tools, what=f"problem {problem.id}")

    def render_prompt(
        self, messages: Messages, tools: list[dict[str, Any]] | None, what: str = "a conversation"
    ) -> str:
        """Returns a prompt as text. If it ends in a started turn, the response will continue it."""
        messages = list(map(self._as_templates_expect, messages))
        started = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        if self._instruct:
            messages = self._instruct(messages)
        text = self.render_messages(messages, tools, what=what)
        if started and self._template is None:
            return f"{text}\n\n{started}"
        if started.startswith("<think>") and text.rstrip().endswith("<think>"):
            text = text.rstrip().removesuffix("<think>")  # the template has opened it too
        return text + started

    def _as_templates_expect(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns a message with no BOS of its own, and with its calls' arguments parsed."""
        if "tool_calls" in message:
            message = message | {"tool_calls": with_parsed_arguments(message["tool_calls"])}
        if self._own_bos:
            message = message | {"content": self._own_bos.sub(r"\1", message["content"])}
        return message

    @cached_property
    def _own_bos(self) -> re.Pattern[str] | None:
        """Matches a BOS that begins a question, if every prompt gets one in any case."""
        bos = getattr(self.tokenizer, "bos_token", None)
        if self._is_legacy or not bos:
            return None
        if self._template is None:
            adds_bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        else:  # some tokenizers call the mark that opens every turn their BOS
            adds_bos = self._frame.lstrip().startswith(bos) and self._frame.count(bos) == 1
        wrapping = re.escape(self._config.template.partition("{problem}")[0])
        return re.compile(rf"\A({wrapping})??(?:\s*{re.escape(bos)})+") if adds_bos else None

    @cached_property
    def _frame(self) -> str:
        """The prompt of a placeholder, or "" if the chat template refuses that."""
        try:
            return self.render_messages([{"role": "user", "content": _PLACEHOLDER}])
        except InputError:
            return ""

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
        """Returns the problems with their prompts. One that is too long is dropped, never cut.

        An episode that has no question is kept as it is.
        """
        if not (asked := [problem for problem in problems if problem.question]):
            return problems
        if len(asked) < len(problems):
            by_id = {problem.id: problem for problem in self.tokenize(asked, source)}
            return [by_id.get(p.id, p) for p in problems if p.id in by_id or not p.question]
        if self._template is not None:
            warn_of_markup(problems, source, self.tokenizer, self._frame.split(_PLACEHOLDER))
        warn_of_unshown_calls(problems, source, self._template)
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
