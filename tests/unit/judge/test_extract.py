"""Finding the answer in a response."""

import pytest

from xdapo.judge.math.extract import last_number, stated_answer


@pytest.mark.parametrize(
    "text", ["#### 3. Check", "#### Step 3", "##### 3", "\\boxed{}", "Answer:", ""]
)
def test_these_state_no_answer(text):
    assert stated_answer(text) is None


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 - 2 = 7 left.", "7"),
        ("9-2", "2"),
        ("it is -7.", "-7"),
        ("costs $1,200.50.", "1,200.50"),
        ("1,2,3", "3"),
        ("about .5", ".5"),
        ("\u22121{,}200", "-1,200"),
        ("so \\frac{1}{2}", "\\frac{1}{2}"),
        ("none", None),
    ],
)
def test_last_number(text, number):
    assert last_number(text) == number
