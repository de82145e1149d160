import pytest
from tiny import make_problem

from xdapo.judge.style import StyleJudger


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("", 0),
        ("Yes.", 0.4),
        ("123456789", 0.2),
        ("1234567890", 0.3),
        ("x" * 19 + "!", 0.6),
        ("x" * 300, 0.4),
        ("x" * 301, 0.1),
        ("no " * 9, 0.0),
        ("a b c d e f g a a a", 0.1),
        ("a b c a a a a a a a", 0.1),
    ],
)
async def test_the_style_reward(response, reward):
    assert (await StyleJudger().judge(response, make_problem())).reward == reward
