"""Pairs of a gold and a response, which the math judger must find right or wrong."""

RIGHT = [
    *(("540", form) for form in ("**Answer:** 540", "Answer: 540.", "Answer: 540.0", "#### 540")),
    *(
        ("540", form)
        for form in ("\\boxed{540}", "**Answer: 540**", "Answer:\n$540$", "answer: \\$540")
    ),
    ("540", "**Final Answer**:\n\\[\n\\boxed{540}\n\\]"),
    ("540", "Answer: 540\n" + "And so the story goes on and on. " * 40),
    ("540", "Answer: 12\nNo, wait.\nAnswer: 540"),
    ("540", "\\boxed{12} is wrong, so it is \\boxed{540}"),
    ("540", "\\boxed{540}\n#### 3. Check the result"),
    ("540", "\\boxed{x = 540}"),
    ("540", "Answer: 540. " + "And so the story goes on and on. " * 40),
    ("540", "\\boxed{540}\nTo verify the answer: plug it back in."),
    ("540", "Answer: 540\n\nLet me check the answer:\nWe add 500 and 40."),
    ("540", "Final Answer: The final answer is $540$. I hope it is correct."),
    ("540", "Answer:\n\nAnswer: 540"),
    *(("540", form) for form in ("Answer: __540__", "Answer: $**540**", "The answer is: 540")),
    *(("540", "\\boxed{540}\n#### " + heading) for heading in ("2. $x=3$", "验证", "3. Is it")),
    *(
        ("540", form)
        for form in (
            "\\boxed{\\text{Answer: } 540}",
            "\\boxed{\\text{Final Answer: 540}}",
            "\\boxed{Answer: 540}",
            "\\textbf{Answer:} 540",
            "\\textbf{Answer}: 540",
            "\\[ \\text{Answer: } 540 \\]",
            "$\\text{Answer: 540}$",
            "\\boxed{540}\n\n**Final Answer:** Janet makes $540 every day.",
            "#### 540\nAnswer: There are **540** apples.",
            "Answer: 540\n\nLet me verify the answer: 540 / 6 = 90",
            "Answer: \\boxed{540} miles, whether or not it rains",
            "Answer: The number of red or blue balls is \\boxed{540}.",
            "Answer: After 3 days, \\boxed{540} are left, 20 of them red.",
            "Answer: 540 \\boxed{540}",
            "Answer: 所以, \\boxed{540}",
            "Answer: \\boxed{540}, " + "\\a" * 90 + " in all",
            "Answer: 6 \\cdot 90 = \\boxed{540}",
            "**Answer:** $\\boxed{540}$, as expected.",
        )
    ),
    ("1200", "\\boxed{1200}\nFinal Answer: The cost is \\(1,200\\) dollars."),
    ("1, 2", "Answer: 1, \\boxed{2}"),
    ("025", "Answer: 25"),
    ("27.0", "Answer: 27"),
    ("1,200", "Answer: 1200"),
    ("1200", "\\boxed{1{,}200}"),
    ("1200", "Answer: 1 200"),
    ("0", "Answer: 0"),
    ("-0.5", "\\boxed{-\\dfrac{1}{2}}"),
    ("\\frac{\\sqrt{2}}{2}", "\\boxed{\\frac{1}{\\sqrt{2}}}"),
    ("2^{-70}", "\\boxed{\\frac{1}{2^{70}}}"),
    ("1, 2, 3", "\\boxed{3}, \\boxed{2} and \\boxed{1}"),
    ("\\{1, 2\\}", "\\boxed{\\{2, 1\\}}"),
]


WRONG = [
    ("2^{-70}", "\\boxed{2^{-71}}"),
    ("0", "\\boxed{2^{-71}}"),
    ("9007199254740993", "Answer: 9007199254740992"),
    ("1, 2, 3", "\\boxed{1, 2}"),
    ("1, 2, 3", "\\boxed{3}"),
    ("7", "\\boxed{\\pm 7}"),
    ("7", "Answer: -7"),
    *(
        ("7", form)
        for form in ("Answer: 5 or 7", "Answer: 7 or 5", "Answer: 5, 6, 7", "Answer: 7, 8")
    ),
    *(
        ("7", form)
        for form in ("\\boxed{5} or \\boxed{7}", "$\\boxed{5}$, $\\boxed{7}$", "Answer: 3 4")
    ),
    ("7", "Answer: 7\nAnswer: 8"),
    ("7", "\\boxed{3}, or maybe \\boxed{7}"),
    ("7", "x=\\boxed{3} or x=\\boxed{7}"),
    ("7", "Answer: \\boxed{7} or 8"),
    *(
        ("540", form)
        for form in (
            "Answer: 541, 539, \\boxed{540}",
            "Answer: $541$ and $\\boxed{540}$",
            "Answer: 541 \\boxed{540}",
            "Answer: \\boxed{540} miles, 541 miles",
            "Answer: \\boxed{540} or more",
            "Answer: 541, or it could well be \\boxed{540}",
            "Answer: not \\boxed{540}",
            "Answer: it can't be $\\boxed{540}$",
            "Answer: 540. Or maybe 541",
            "\\boxed{541 or Answer: 540}",
            "\\boxed{541}, \\boxed{Answer: 540}",
            "\\text{Answer: 540} or 541",
            "\\boxed{540}\nFinal Answer: Janet makes $541 every day.",
            "\\boxed{540}\nFinal Answer: Janet makes 540 or 541.",
            "\\boxed{540}\nFinal Answer: Janet doesn't make 540.",
            "\\boxed{540}\nFinal Answer: Janet makes 540 thousand.",
            "Answer: 540\nNo, the answer: 540 + 1 = 541",
        )
    ),
    ("7", "Answer: 3 Answer: 7"),
    ("7", "It is 7."),
    ("7", "\\boxed{7"),
    ("7", "Answer: 1/0"),
]
