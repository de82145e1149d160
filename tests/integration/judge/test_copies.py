"""Answers that only repeat the question's formula, and right ones that happen to stand in it."""

# ruff: noqa: E501, RUF001

import json
import os
from pathlib import Path

import pytest
from judging import asked, scored

from xdapo import config as c
from xdapo.judge.protocol import Response
from xdapo.types import Problem

# A line is `question :: gold :: right answers :: copies`, with `;;` between answers.
CASES = {
    "respelt": r"""
        Compute $17 \times 23$. :: 391 :: 391.0 ;; \frac{782}{2} :: 17 \times 23 ;; 17\cdot23 ;; 17*23 ;; 23 × 17 ;; (17)(23) ;; \left(17 \times 23\right) ;; 17.0 \cdot 23 ;; 17 \times 23 \text{ apples}
        What is $7!$? :: 5040 :: 5,040 :: 7! ;; (7)! ;; {7}!
        Expand $(x+2)(x+7)$. :: x^2+9x+14 :: 14 + 9x + x^2 :: (x+2)(x+7) ;; (7+x)\cdot(2+x) ;; \left(x + 2\right)\left(x + 7\right)
        Expand $x(x+2)$. :: x^2+2x :: 2x + x^2 :: x(x+2) ;; (2+x)x
        Factor $ab+5b+2a+10$. :: (a+5)(b+2) :: (b+2)(5+a) :: ab+5b+2a+10 ;; 10+2a+5b+ba
        Reduce $\frac{51}{68}$. :: \frac{3}{4} :: 3/4 ;; 0.75 :: \frac{51}{68} ;; \dfrac{51}{68} ;; 51/68 ;; 51 \div 68
        Simplify \[\sqrt{242}.\] :: 11\sqrt2 :: \sqrt{2} \cdot 11 :: \sqrt{242} ;; √242 ;; sqrt(242) ;; 242^{1/2}
        Evaluate \(\dbinom{31}{28}\). :: 4495 :: 4,495 :: \binom{31}{28}
        Compute $0.\overline{7}-0.\overline{4}$. :: \frac13 :: 0.\overline{3} :: 0.\overline{7}-0.\overline{4}
        Find $\sin 30^\circ$. :: \frac12 :: 0.5 :: \sin 30^\circ ;; \sin(30°)
        Simplify $\frac{\cos x}{\sin x}$. :: \cot x :: \cot(x) :: \frac{\cosx}{\sinx}
        Evaluate $\log_2 64$. :: 6 :: 6.0 :: \log_2 64 ;; \log_{2}(64)
        Evaluate $\left|-5\right|$. :: 5 :: 5.0 :: |-5|
        Compute $7 \times 1$. :: 7 :: 7.0 :: 7 \cdot 1
        Compute $1,200 + 1{,}300$. :: 2500 :: 2,500 :: 1200 + 1300
        Compute $2\begin{pmatrix} 1 \\ 3 \end{pmatrix}$. :: \begin{pmatrix} 2 \\ 6 \end{pmatrix} :: (2, 6) :: 2\begin{bmatrix}1\\3\end{bmatrix}
        Rationalize the denominator of $\frac{1}{\sqrt{2}}$. :: \frac{\sqrt2}{2} :: \frac12\sqrt2 :: \frac{1}{\sqrt2} ;; 1/\sqrt{2}
        Expand $\frac{(x-1)^2}{2}$. :: \frac12x^2-x+\frac12 :: \frac{x^2-2x+1}{2} :: \frac{(x-1)^2}{2}
        Simplify $\frac{(x+1)^2(x-1)}{x-1}$. :: x^2+2x+1 :: (x+1)^2 :: \frac{(x+1)^2(x-1)}{x-1}
    """,
    "padded": r"""
        Compute $17 \times 23$. :: 391 :: 391 + 0 :: 17 \times 23 + 0 ;; 1 \cdot 17 \cdot 23 ;; \frac{17 \times 23}{1} ;; 23 \cdot 17 + 5 - 5 ;; (17+0) \cdot 23 ;; -(-17 \cdot 23) ;; |17 \cdot 23|
        Expand $(x+2)(x+7)$. :: x^2+9x+14 :: x^2+9x+14+0 :: (x+2)(x+7)+0 ;; (x+7+0)(x+2) ;; (x+2)(x+7)+x-x ;; \frac{2(x+2)(x+7)}{2} ;; (1 \cdot x+2)(x+7)^1
        Reduce $\frac{51}{68}$. :: \frac34 :: \frac{3}{4} \cdot 1 :: \frac{51+0}{68} ;; \frac{51.0}{68} ;; +\frac{51}{68}
    """,
    "equations and lists": r"""
        Compute $17 \times 23$. :: 391 :: 17 \times 23 = 391 ;; 391 = 17 \times 23 ;; x = 17 \times 23 = 391 ;; 17 \times 23 \text{ or } 391 :: x = 17 \times 23 ;; a_1 + a_2 = 17 \times 23 ;; 17 \times 23 = 23 \times 17 ;; 17 \times 23 \approx 400.0 ;; 17 \times 23, 23 \cdot 17 ;; \text{The product is } 17 \times 23
        Let $N = 2^{10} - 1$. Find $N$. :: 1023 :: N = 1023 :: 2^{10}-1 ;; N = 2^{10} - 1
        $12 + 30 = ?$ :: 42 :: 12 + 30 = 42 :: 12 + 30
        Compute $2+3$ and $4 \cdot 5$. :: 5, 20 :: 20, 5 :: 2+3, 4 \cdot 5 ;; 5, 4 \cdot 5
        (a) Compute $2+3$. (b) Compute $4 \cdot 5$. :: 5, 20 :: 20, 5 :: 2+3, 20
        Solve $2x + y = 3$ for $y$. :: y = 3 - 2x :: y = -2x + 3 :: 2x + y = 3 ;; 3 = y + 2x
        Write $x > 2$ in interval notation. :: (2, \infty) :: x \in (2, \infty) :: x > 2
        If $a + b + c = 0$ and $abc = 0$, find the maximum of $a^3+b^3+c^3$. :: 0 :: M = 0 :: a + b + c = 0
    """,
    "plain text": r"""
        What is 17*23? :: 391 :: 391.0 :: 17 \times 23
        What's 17 x 23 :: 391 :: 391.0 :: 17 \times 23
        What is 17 times 23? :: 391 :: 391.0 :: 17 \times 23
        What is $17$ multiplied by $23$? :: 391 :: 391.0 :: 17 \cdot 23
        Find the product of 17 and 23. :: 391 :: 391.0 :: 17 \times 23
        Subtract 9 from 400. :: 391 :: 391.0 :: 400 - 9
        What is 12 squared? :: 144 :: 144.0 :: 12^2
        What is 2 to the power of 10? :: 1024 :: 4^5 :: 2^{10}
        What is the square root of 144? :: 12 :: 12.0 :: \sqrt{144}
        What is 84 ÷ 4? :: 21 :: 21.0 :: 84/4 ;; \frac{84}{4}
        Calculate -3 + (4 - 9)**2. :: 22 :: 22.0 :: -3 + (4-9)^2
        Calculate **2**3 + 1** (no calculator). :: 9 :: 9.0 :: 2^3 + 1
        Simplify ax+by+ax (a and b are constants). :: 2ax+by :: by+2ax :: ax+by+ax
        Simplify a + a + 3b. :: 2a+3b :: 3b+2a :: a+a+3b
        Q1) 3×4 - show your work :: 12 :: 12.0 :: 3 \times 4
        Évaluez “3 × 4” à la main. :: 12 :: 12.0 :: 3 \times 4
        Compute 3 × 4, or 0 if that is undefined. :: 12 :: 12.0 :: 3 \times 4
        Quick! 3 × 4 /no_think :: 12 :: 12.0 :: 3 \times 4
        Problem 4: 6 + 7 * 8 = :: 62 :: 62.0 :: 6+7 \cdot 8
        计算：17×23。 :: 391 :: 391.0 :: 17 \times 23
        End with Answer: $Answer. Compute $17 \times 23$. It costs \$5. :: 391 :: 391.0 :: 17 \times 23
        Compute 17 × 23. (A) 381 (B) 391 (C) 401 :: 391 :: (B) 391 :: 17 \times 23
    """,
    "another form is asked for": r"""
        Write $\frac{3}{20}$ as a decimal. :: 0.15 :: .15 :: \frac{3}{20} ;; 3/20
        What is $\frac{9}{2}$ expressed as a decimal? :: 4.5 :: 4.50 :: \frac92
        Convert 0.75 to a fraction. :: \frac34 :: 3/4 :: 0.75 ;; .750
        Express as a decimal. $\frac38$ :: 0.375 :: .375 :: \frac{3}{8}
        What is $35\%$ as a decimal? :: 0.35 :: .35 :: 35\%
        Write $2\frac34$ as an improper fraction. :: \frac{11}{4} :: 11/4 :: 2\frac{3}{4}
        Convert $30^\circ$ to radians. :: \frac{\pi}{6} :: \pi/6 :: 30^\circ
        Write 1200 in scientific notation. :: 1.2 \times 10^3 :: 1.2 \cdot 10^{3} :: 1200
        Find the prime factorization of 360. :: 2^3 \cdot 3^2 \cdot 5 :: 5 \cdot 3^2 \cdot 2^3 :: 360
        Compute $3 \times 10^2$. :: 300 :: 300.0 :: 3 \times 10^2
    """,
    "right answers that stand in the question": r"""
        A coin shows heads with chance $0.5$. What is the chance of tails? :: \frac12 :: 0.5 ;; 50\% ::
        A coin shows heads with chance $\frac12$. What fraction of tosses is tails? :: 0.5 :: \frac{1}{2} ::
        Which is larger, $2^{10}$ or $10^3$? :: 1024 :: 2^{10} ::
        Which is larger: 6/8 or 2/3? :: 0.75 :: \frac{6}{8} ::
        Find the greatest of $3^4$, $4^3$ and $2 \cdot 30$. :: 81 :: 3^4 ::
        Find the largest element of $\{2^3, 5, 7\}$. :: 8 :: 2^3 ::
        How many subsets has a set of ten? $\textbf{(A) } 10^2 \qquad \textbf{(B) } 2^{10} \qquad \textbf{(C) } 10!$ :: 1024 :: 2^{10} ::
        How many subsets has a set of ten? A. 2^10 B. 10^2 :: 1024 :: 2^{10} ::
        What is $\sqrt{53}$ in simplest radical form? :: \sqrt{53} :: √53 ;; 1\sqrt{53} ;; x = \sqrt{53} ::
        Reduce $\frac{3}{7}$ if possible. :: \frac37 :: 3/7 ;; \dfrac{3}{7} ::
        Factor $x^2 + 1$ over the reals. :: x^2+1 :: 1 + x^2 ::
        Find $f''(x)$ if $f(x) = e^x + e^{-x}$. :: f''(x) = e^{-x} + e^x :: e^x + e^{-x} ::
        If $\sin x = \frac{1}{\sqrt2}$ and $x$ is acute, what is $\cos x$? :: \frac{\sqrt2}{2} :: \frac{1}{\sqrt{2}} ::
        One base angle of an isosceles triangle is $30^\circ$. Find the other. :: \frac{\pi}{6} :: 30^\circ ::
        For $x > 0$, where is $\ln x$ increasing? :: (0, \infty) :: x > 0 ::
        A square has side $x+1$. What is its area? :: x^2+2x+1 :: (x+1)^2 ::
        Enlarge the circle $x^2+y^2=4$ by half. :: \frac{x^2}{9}+\frac{y^2}{9}=1 :: x^2+y^2=9 ::
        There are 17 boxes of 23 pens. How many pens are there? :: 391 :: 17 \times 23 ::
        Is the root $x = 5$ or $x = 6$? :: 5 :: x = 5 ::
        What is 5? :: 5 :: 5.0 ;; x = 5 ;; 5 \text{ cm} ::
    """,
}

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def is_right(judger, response, problem):
    [verdict] = await judger.score([Response(response)], problem)
    return verdict.correct


@pytest.mark.parametrize("kind", CASES)
async def test_a_copy_is_wrong_only_because_of_its_question(judger, kind):
    mistakes = []
    for line in CASES[kind].strip().splitlines():
        question, gold, right, copies = (part.strip() for part in line.split(" ::"))
        for answers, expected in ((f"{gold} ;; {right}", True), (copies, False)):
            for answer in filter(None, answers.split(" ;; ")):
                box = f"\\boxed{{{answer}}}"
                if not await is_right(judger, box, asked(gold, "?")):
                    mistakes.append(f"{answer} is not {gold}")
                elif await is_right(judger, box, asked(gold, question)) != expected:
                    mistakes.append(
                        f"{'rejected' if expected else 'accepted'} {answer}: {question}"
                    )
    assert not mistakes, "\n".join(mistakes)


async def test_the_question_may_be_in_any_message_but_the_assistants(judger):
    async def accepts_copy(role):
        messages = [
            {"role": role, "content": "Compute 17*23"},
            {"role": "user", "content": "1 try"},
        ]
        return await is_right(judger, "Answer: 17*23", Problem("p", messages, "391"))

    assert [await accepts_copy(r) for r in ("system", "user", "assistant")] == [False, False, True]


async def test_a_huge_response_or_question_hides_no_copy(judger):
    prose = "Take 2 + 2 of $x$, and so on. " * 4000
    assert not await is_right(judger, prose + "\\boxed{17*23}", asked("391", "Compute 17*23."))
    assert not await is_right(judger, "\\boxed{17*23}", asked("391", prose + "Compute 17*23."))


@pytest.mark.parametrize(
    "config",
    [
        c.MathJudger(extract="last_number"),
        c.SourceJudger(judgers={"*": c.WeightedJudger(judgers={"m": c.MathJudger(after="So")})}),
    ],
)
async def test_the_scorer_gives_every_math_judger_its_question(config):
    problem = asked("3/4", "Reduce 51/68.")
    assert not (await scored(config, "So \\boxed{51/68}", problem=problem)).verdict.correct
    assert (await scored(config, "So \\boxed{3/4}", problem=problem)).verdict.correct


@pytest.mark.skipif("XDAPO_TEST_DATA" not in os.environ, reason="XDAPO_TEST_DATA is not set")
async def test_math500s_solutions_stay_right_beside_their_questions(judger):
    lines = (Path(os.environ["XDAPO_TEST_DATA"]) / "math500.jsonl").read_text().splitlines()
    for row in map(json.loads, lines):
        assert await is_right(judger, row["solution"], asked(row["answer"], row["problem"])), row
