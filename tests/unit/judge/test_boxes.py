"""The box parser."""

import pytest

from xdapo.judge.math.boxes import find_boxes


@pytest.mark.parametrize(
    ("text", "contents"),
    [
        (r"\boxed{1} and \fbox { \frac{1}{2} }", ["1", r"\frac{1}{2}"]),
        (r"\boxed{\left\{ x \right.}", [r"\left\{ x \right."]),
        (r"\boxed{x = \boxed{1}}", ["1", r"x = \boxed{1}"]),
        (r"\boxed{1} \boxed{2", ["1"]),
        (r"} {1} \boxed 2", []),
    ],
)
def test_closed_boxes_are_found_in_the_order_that_they_close(text, contents):
    assert [box.content(text) for box in find_boxes(text)] == contents
