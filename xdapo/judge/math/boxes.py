"""Finds the `\\boxed`, `\\fbox` and `\\framebox` commands of a text, in linear time."""

import re
from typing import NamedTuple

BRACE = re.compile(r"\\[\\{}]|\{|\}")  # or an escaped character, which must not count as one
_OPENING = re.compile(r"\\(?:boxed|fbox|framebox(?:\[[^\]{}]{0,20}\]){0,2})\s{0,4}\{")
_OPENING_OR_BRACE = re.compile(f"{_OPENING.pattern}|{BRACE.pattern}")


class Box(NamedTuple):
    """The place of one box in a text, from its backslash to just after its closing brace."""

    start: int
    content_start: int
    end: int

    def content(self, text: str) -> str:
        return text[self.content_start : self.end - 1].strip()


def find_boxes(text: str) -> list[Box]:
    """Returns the boxes whose braces close, in the order in which they close."""
    boxes: list[Box] = []
    opened: list[tuple[int, tuple[int, int]]] = []  # each open box's depth, and its opening's span
    position = 0
    while first := _OPENING.search(text, position):
        depth, position = 0, len(text)
        for token in _OPENING_OR_BRACE.finditer(text, first.start()):
            if token[0] == "}":
                depth -= 1
                if opened[-1][0] == depth:
                    boxes.append(Box(*opened.pop()[1], token.end()))
                if not opened:
                    position = token.end()
                    break
            elif len(token[0]) != 2:  # not an escaped character
                if token[0] != "{":
                    opened.append((depth, token.span()))
                depth += 1
    return boxes
