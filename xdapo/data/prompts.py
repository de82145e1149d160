"""Turns a problem's messages into the token ids that the model is prompted with."""

import logging
import re
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from jinja2 import TemplateError

from xdapo.config import Data
from xdapo.data.chat_template import read_chat_template, reads_clock, with_clock_stopped
from xdapo.data.messages import with_parsed_arguments
from xdapo.errors import InputError
from xdapo.types import Ids, Messages, Problem

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PLACEHOLDER = "xdapo0turn"
_CHAT_MARKUP = (
    r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[/?INST\]|<(?:start|end)_of_turn>|\A\s*<(?:s|bos)>"
)
_BATCH_PROMPTS = 512  # a tokenizer's output is many times the size of the ids

log = logging.getLogger(__name__)


class Renderer:
    """Renders messages with the chat template, and tokenizes them.

    `instructions`, such as how to call tools, go at the end of the system message. A template that
    reads the clock gets `now`, so that a prompt is the same whenever it is rendered. With
    `is_legacy` a BOS in a question is doubled, as in the run that is being resumed.
    """

    def __init__(
        self,
        config: Data,
        tokenizer: "PreTrainedTokenizerBase",
        instructions: str | None = None,
        now: datetime | None = None,
        is_legacy: bool = False,
    ) -> None:
        self._is_legacy = is_legacy
        self._config = config
        self._tokenizer = tokenizer
        self._instructions = instructions
        self._template = read_chat_template(config, tokenizer)
        self._arguments = config.template_kwargs
        if now and self._template and reads_clock(self._template):
            self._template, self._arguments = with_clock_stopped(
                self._template, self._arguments, now
            )

    def render(self, problem: Problem) -> str:
        """Returns the problem's prompt as text."""
        messages = list(map(self._as_templates_expect, problem.messages))
        started = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        first, *rest = messages
        if self._instructions and first["role"] == "system":
            messages = [{**first, "content": f"{first['content']}\n\n{self._instructions}"}, *rest]
        elif self._instructions:
            messages = [{"role": "system", "content": self._instructions}, *messages]
        text = self._render(messages, f"problem {problem.id}")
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
        bos = getattr(self._tokenizer, "bos_token", None)
        if self._is_legacy or not bos:
            return None
        if self._template is None:
            adds_bos = self._tokenizer.encode("a")[0] == self._tokenizer.bos_token_id
        else:  # some tokenizers call the mark that opens every turn their BOS
            adds_bos = self._frame.lstrip().startswith(bos) and self._frame.count(bos) == 1
        wrapping = re.escape(self._config.template.partition("{problem}")[0])
        return re.compile(rf"\A({wrapping})??(?:\s*{re.escape(bos)})+") if adds_bos else None

    @cached_property
    def _frame(self) -> str:
        """The prompt of a placeholder, or "" if the chat template refuses that."""
        try:
            return self._render([{"role": "user", "content": _PLACEHOLDER}], "a question")
        except InputError:
            return ""

    def _warn_of_misfits(self, problems: list[Problem], source: str) -> None:
        """Warns of questions that hold chat markup, and of tool calls that are not shown."""
        if self._template is not None:
            added = self._tokenizer.added_tokens_decoder.values()
            own = [t.content for t in added if t.special and t.content in self._frame]
            own.append(self._frame.partition(_PLACEHOLDER)[2].strip())
            marks = [*(re.escape(mark) for mark in own if len(mark) > 2), _CHAT_MARKUP]
            markup = re.compile("|".join(marks))
            if found := [(p, mark) for p in problems if (mark := markup.search(p.question))]:
                log.warning(
                    "%s: %d questions already hold chat markup or a BOS, such as %r in %.60r, and "
                    "the chat template wraps them again. To use them as they are, set "
                    "data.chat_template=none",
                    *(source, len(found), found[0][1][0], found[0][0].question),
                )
        calls = sum(any("tool_calls" in m for m in problem.messages) for problem in problems)
        if calls and "tool_calls" not in (self._template or ""):
            log.warning(
                "%s: %d prompts hold tool_calls, which the chat template leaves out: set "
                "data.chat_template to one that shows them",
                *(source, calls),
            )

    def _render(self, messages: Messages, what: str, opens_turn: bool = True) -> str:
        if self._template is None:
            return "\n\n".join(message["content"] for message in messages)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                add_generation_prompt=opens_turn,
                tokenize=False,
                **self._arguments,
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template fails on {what}: {error}") from None
        return text

    def end_of_turn(self) -> str:
        """Returns the text that the chat template puts after an answer, or "" if it shows none."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            text = self._render(turns, "an answer", opens_turn=False)
        except InputError:  # a template may be made for prompts alone
            return ""
        return text.partition(_PLACEHOLDER)[2]

    def observation_ids(self, observation: str, last_token: int) -> Ids:
        """Returns the tokens from the end of the model's turn to the start of its next one.

        They hold `observation` as a user's message. Nothing earlier is tokenized again.
        """
        observation = observation.encode(errors="replace").decode()
        for special in self._special_texts:  # an observation must not be able to end its turn
            observation = observation.replace(special, f"{special[0]} {special[1:]}")
        before, after = self._observation_frame
        if self._template is not None:  # the model has usually written the end of its turn
            before = before.removeprefix(self._tokenizer.decode([last_token]))
        ids = self._tokenizer.encode(
            before + observation + after, add_special_tokens=False, verbose=False
        )
        return np.array(ids, np.int32)

    @cached_property
    def _observation_frame(self) -> tuple[str, str]:
        """The text that the chat template puts before and after an observation."""
        if self._template is None:
            return "\n\n", "\n\n"
        turns = [("user", "?"), ("assistant", _PLACEHOLDER), ("user", _PLACEHOLDER)]
        text = self._render(
            [{"role": role, "content": content} for role, content in turns], "a second turn"
        )
        if len(parts := text.split(_PLACEHOLDER)) != 3:
            raise InputError("agent needs a chat template that shows each turn once")
        return parts[1], parts[2]

    @cached_property
    def _special_texts(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special]

    def tokenize(self, problems: list[Problem], source: str) -> list[Problem]:
        """Returns the problems with their prompts. One that is too long is dropped, never cut.

        An episode that has no question is kept as it is.
        """
        if not (asked := [problem for problem in problems if problem.question]):
            return problems
        if len(asked) < len(problems):
            by_id = {problem.id: problem for problem in self.tokenize(asked, source)}
            return [by_id.get(p.id, p) for p in problems if p.id in by_id or not p.question]
        self._warn_of_misfits(problems, source)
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
        encoded = self._tokenizer(
            texts,
            add_special_tokens=self._template is None,
            return_attention_mask=False,
            verbose=False,
        )
        return [np.array(ids, np.int32) for ids in encoded["input_ids"]]
