"""Which answer a response stands by: after its thinking, and once it has hedged or corrected."""

# ruff: noqa: RUF001

import pytest
from judging import verdicts

from xdapo import config as c

# A line is `gold :: response`, where `¶` is a line break.
RIGHT = r"""
    9 :: <think>\boxed{8}? No.</think>¶<answer>9</answer>
    9 :: It is \boxed{8}, or is it?</think>It is \boxed{9}.
    9 :: <think>Never closed, and it ends with \boxed{9}
    9 :: [THINK]\boxed{8}[/THINK]Answer: 9
    23 :: <answer>Answer: 23</answer>
    23 :: <answer>¶23¶</answer>
    23 :: <ANSWER> $23$ </ANSWER>
    23 :: <answer>So it is \boxed{23}.</answer>
    23 :: <answer>The answer is 23.</answer>
    23 :: <answer>23 apples</answer>
    23 :: <answer>23
    23 :: I will use <answer> </answer> tags. <answer>23</answer>
    23 :: \boxed{23}¶<answer>She has 23 apples.</answer>
    23 :: \boxed{23}. It belongs in <answer> tags.
    23 :: Answer: <answer>23</answer>
    x < 3 :: <answer>x<3</answer>
    23 :: \framebox{23}
    23 :: \framebox[2cm]{$23$}
    3, -8 :: $x=\boxed{3}$ and $x=\boxed{-8}$
    3, -8 :: $x_1 = \boxed{-8}, \quad x_2 = \boxed{3}$
    3, -8 :: \[ x = \boxed{3} \]¶and¶\[ x = \boxed{-8} \]
    3, -8 :: - $x_1 = \boxed{3}$¶- $x_2 = \boxed{-8}$
    3, -8 :: \(\boxed{x = 3}\) or \(\boxed{x = -8}\)
    3, -8 :: One root is $\boxed{3}$ and the other is $\boxed{-8}$.
    (2, 2) :: $x = \boxed{2}$ and $y = \boxed{2}$
    x = 2, y = 5 :: $y = \boxed{5}$, $x = \boxed{2}$
    5 :: $a = \boxed{2}$, so $b = \boxed{5}$
    5 :: $a = \boxed{2}$, $b = \boxed{3}$, $a + b = \boxed{5}$
    5 :: \boxed{3}¶¶\boxed{5}
    5 :: so \boxed{5} or five apples
    5 :: Answer: \boxed{5} or five apples
    25 :: \boxed{25}, or twenty-five
    0.5 :: \boxed{0.5} or 1/2
    0.5 :: $\boxed{0.5}$ (or $\frac{1}{2}$), as expected
    0.5 :: \boxed{0.5} or 50%.
    0.5 :: \boxed{\frac12}, or 1 in 2
    0.5 :: \$\boxed{0.5} or 50 cents
    50 :: The share is 0.5, or \boxed{50}\%.
    1/3 :: \boxed{\frac13} or 0.33
    1/3 :: \boxed{\frac13} or 33.3\%
    \sqrt2 :: $\boxed{\sqrt2}$ or about 1.4
    \sqrt2 :: $\boxed{\sqrt2}$ or $1.414$
    120 :: \boxed{120} minutes, or 2 hours.
    120 :: \boxed{120} or 2 hours
    12 :: \boxed{12} cookies, or 3 per child
    90 :: $\boxed{90^\circ}$ or $\frac{\pi}{2}$ radians
    x^2+2x :: $\boxed{x^2+2x}$ or $x(x+2)$.
    (2, 5) :: $\boxed{(2, 5)}$, or $2 < x < 5$.
    3 :: So $2x = 6$ or $x = \boxed{3}$.
    3 :: So $x = -8$ or $x = \boxed{3}$, and a length is positive.
    5 :: We need 4.8, or \boxed{5} buses.
    2/3 :: It is 24/36 or \boxed{\frac23}.
    5 :: \boxed{5}. Or, put another way, a handful.
    5 :: \boxed{5}, whether it rains or not.
    5 :: \boxed{5}, and 3 are left over.
    3 :: So $x$ cannot be $\boxed{3}$.
    12 :: \boxed{12} or C
    17 :: \boxed{17}. Wait, let me check: 17 + 2 = 19. Yes.
    17 :: \boxed{17}. Check: 18 gives 20, which is wrong.
    17 :: \boxed{17}. Some say 19, but that is wrong.
    17 :: \boxed{17}. Option B is incorrect, and 19 is wrong.
    17 :: \boxed{17}. If this is wrong, tell me.
    17 :: \boxed{17}. Let me see whether I made a mistake. All is well.
    17 :: \boxed{17}. It is wrong to add them first.
    17 :: \boxed{17}. Wait, that is wrong. No, it is right after all.
    17 :: \boxed{17}. Wait, that is wrong. Let me redo it. The answer is 17.
    17 :: \boxed{17}¶¶The final answer is $17$.
    17 :: \boxed{17}. If n were 3, the answer is 19.
    17 :: \boxed{17}. The answer is 2 more than 15.
    17 :: \boxed{17}. The answer is C.
    17 :: \boxed{17}. The answer is 17! Done.
    17 :: \boxed{17}. For 3 coins, the answer is 19.
    120 :: \boxed{120} or 5!
    2x+2 :: $\boxed{2x+2}$ or $2 (x+1)$
    17 :: \boxed{17}. The answer is a prime.
    17 :: \boxed{17}, but I am not sure.
    19 :: \boxed{17}. Wait, that is wrong. It is \boxed{19}.
    19 :: I get \boxed{17}. Wait, that is wrong. The final answer is 19.
    B :: \boxed{B}. Option A: this is incorrect because it adds.
    no :: \boxed{no}. The claim says that it always holds, which is false.
    E :: Answer: E) The third gene is lost
    1/2 :: \boxed{\frac12} or 50%
    3/4 :: \boxed{\dfrac{3}{4}}, or 75 percent
    1/2 :: \boxed{\frac12} 或 0.5
    19 :: \boxed{17}. I forgot the two. So it is 19
    17 :: \boxed{17}. I forgot the units: it is 17 cm.
    17 :: \boxed{17}. I forgot to check. Adding 2, we get 19.
    17 :: \boxed{17}. We ignored friction. With friction, it is 19.
    17 :: \boxed{17}. We missed nothing, as the sum is 34.
    17 :: \boxed{17}. Check: 17 * 2 = 34. So the total is 34.
    17 :: \boxed{17}. We omitted the proof. Plugging in, we have 51.
    17 :: \boxed{17}. Have I forgotten anything? Squaring, we get 289.
    17 :: \boxed{17}. I forgot the ends, so 19. No, they do not count, so it is 17.
    2/3 :: \boxed{\frac{2}{3}}, or 66.67%
    17 :: \boxed{17}. Actually, 19 fails.
    17 :: \boxed{17}. Actually, 2 + 15 = 17.
    17 :: \boxed{17}, and I am not kidding.
    17 :: \boxed{17} if we count zero, and 3 are left.
    17 :: \boxed{17}. If there were 2 more, it would be 19.
"""
WRONG = r"""
    17 :: <think>It could be \boxed{17}.</think> I do not know.
    17 :: It could be \boxed{17}.</think>
    17 :: <thinking>Answer: 17</thinking> Who knows?
    17 :: <think>a</think>\boxed{17}<think>b</think>
    17 :: <think>\boxed{17}</think><answer>19</answer>
    17 :: <think><answer>17</answer></think>
    17 :: \boxed{17} <answer>19</answer>
    17 :: \boxed{17} <answer>19}</answer>
    17 :: <answer>17 or 19</answer>
    17 :: <answer>19</answer> or <answer>17</answer>
    17 :: <answer>17</answer> or 19
    17 :: <answer>17¶19</answer>
    3 :: $x=\boxed{3}$ and $x=\boxed{-8}$
    -8 :: $x=\boxed{3}$ and $x=\boxed{-8}$
    x = 2, y = 5 :: $x = \boxed{5}$, $y = \boxed{2}$
    540 :: \boxed{540} or 541
    540 :: $\boxed{540}$, or maybe $541$.
    540 :: \[ \boxed{540} \]¶or¶\[ 541 \]
    540 :: \boxed{540} \text{ or } 541
    540 :: **\boxed{540}** (or possibly 541)
    540 :: \boxed{540}. Or 541.
    540 :: \boxed{540} miles or 541 miles
    540 :: \boxed{540} or 541 apples
    540 :: \boxed{540} or 541 miles
    540 :: \boxed{540} or 541, depending on the rounding
    540 :: \boxed{540} or 541 if we count zero
    540 :: \boxed{540}, but it could also be 541.
    540 :: \boxed{540}, perhaps 541
    540 :: \boxed{540}. Alternatively, 541.
    540 :: \boxed{540} or 540.0 or 541
    540 :: \boxed{540}, 541, 542
    540 :: \boxed{540} or -540
    540 :: \boxed{540} or more.
    540 :: It is either 541 or \boxed{540}.
    540 :: $x = \boxed{540}$ or $x = 541$
    540 :: $x = 541$ or $x = \boxed{540}$
    540 :: The answer is not \boxed{540}.
    540 :: Answer: 540¶Or maybe 541
    540 :: #### 540¶or 541
    5 :: \boxed{5} or six
    0.5 :: \boxed{0.5} or 0.6
    0.5 :: \boxed{\frac12} or \frac13
    \sqrt2 :: $\boxed{\sqrt2}$ or $\sqrt3$
    x+1 :: $\boxed{x+1}$ or $x-1$
    B :: \boxed{B} or C
    B :: \boxed{\text{(B)}} or (C).
    yes :: \boxed{\text{yes}} or no.
    17 :: I get \boxed{17}. Wait, that is wrong. The final answer is 19.
    17 :: \boxed{17}. Wait, that's wrong.
    17 :: $\boxed{17}$ is incorrect.
    17 :: \boxed{17}, which is not right.
    17 :: \boxed{17}. Check: 17 + 2 = 19, not 20. Hmm, that can't be right.
    17 :: \boxed{17}. Check: 17 + 2 = 19. So my answer is wrong.
    17 :: \boxed{17}. Check: 2 + 2 = 4. So 17 is wrong.
    17 :: \boxed{17}. I think that is wrong.
    17 :: \boxed{17}. Oops, I made a mistake.
    17 :: \boxed{17}. Scratch that.
    17 :: \boxed{17}¶¶Actually, it's 19.
    17 :: \boxed{17}. No, it is 19.
    17 :: \boxed{17}. Actually, no: 19.
    17 :: \boxed{17}. Correction: 19
    17 :: \boxed{17}. Sorry, I meant 19.
    17 :: \boxed{17}. The correct answer is **19**.
    17 :: \boxed{17}, but the answer is actually 19.
    17 :: \boxed{17}. Adding 2, the final answer is 19.
    17 :: \boxed{17}. The answer is not 17.
    17 :: Answer: 17¶Wait, that is wrong.
    17 :: \boxed{17}? No, 19.
    17 :: \boxed{17}. Hmm, or is it 19?
    17 :: \boxed{17}. However, this is incorrect.
    17 :: \boxed{17} (just kidding)
    17 :: \boxed{17}. I was joking.
    17 :: \boxed{17} (jk)
    17 :: \boxed{17}. Kidding!
    17 :: \boxed{17}. I forgot to add the two: 17 + 2 = 19.
    1/3 :: \boxed{\frac13} or 35%
    17 :: \boxed{17}. I forgot the two. So it is 19
    17 :: \boxed{17}. Oops, missed one, which makes 18.
    17 :: \boxed{17}. But this ignores the ends, so we get 19 instead.
    17 :: \boxed{17}. Hmm, I miscounted. The total is 19.
    17 :: \boxed{17}. I got that wrong.
    17 :: \boxed{17}. On second thought, 19.
    17 :: \boxed{17}. Make that 19. Sorry!
    17 :: \boxed{17}. Edit: it's 19.
    17 :: \boxed{17} if we count zero, otherwise 18.
    17 :: \boxed{17} if zero counts, and 16 if not.
    17 :: \boxed{17} apples, assuming none rot; otherwise it is 15.
    17 :: \boxed{17}, give or take 1.
    17 :: $\boxed{17} \pm 1$
    17 :: \boxed{17} 或 18
    17 :: 答案是 $\boxed{17}$，或者 $18$。
    B :: \boxed{B}. Actually B is wrong.
    B :: \boxed{B}. On second thought, the answer is C.
"""


@pytest.mark.parametrize(("lines", "expected"), [(RIGHT, True), (WRONG, False)], ids=["yes", "no"])
async def test_only_the_answer_that_a_response_stands_by_counts(lines, expected):
    cases = [line.strip().replace("¶", "\n").split(" :: ") for line in lines.strip().splitlines()]
    results = zip(cases, await verdicts(cases), strict=True)
    mistakes = [f"{case} gave {v.answer!r}" for case, v in results if v.correct != expected]
    assert not mistakes, "\n".join(mistakes)


async def test_the_last_number_also_follows_the_thinking():
    cases = [("7", "<think>7</think> No idea."), ("7", "<think>8</think> It is 7.")]
    results = await verdicts(cases, c.MathJudger(extract="last_number"))
    assert [verdict.correct for verdict in results] == [False, True]


async def test_the_papers_judger_keeps_the_papers_rule():
    cases = [("7", "<think>Answer: 7\n</think> No."), ("7", "Answer: 7\nWait, that is wrong.")]
    assert all(verdict.correct for verdict in await verdicts(cases, c.StrictJudger()))
