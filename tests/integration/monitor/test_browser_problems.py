"""The dashboard's evaluation problems in headless Chromium: the grid, and comparing two steps."""

import random
import re

import pytest
from browser import expect
from made_up_runs import MadeUpRun, sample

pytestmark = pytest.mark.reports

live_and_saved = pytest.mark.parametrize("is_live", [True, False])


def marked(step, *problems):
    """Each problem is a text with a letter for each response: right, wrong, or a judger's error."""
    return [
        sample(n, {"r": True, "w": False, "e": None}[mark], response=f"{step} {n} {place}{mark}")
        for n, marks in enumerate(problems)
        for place, mark in enumerate(marks)
    ]


@live_and_saved
def test_any_two_evaluations_list_what_was_learnt_and_lost_side_by_side(made_up, show, is_live):
    for step, marks in {0: "wwwrr", 5: "rrwwr", 10: "rwrrr"}.items():
        made_up.evaluate(step, default=marked(step, *marks))
    page = show(made_up, is_live=is_live)
    change, buttons = page.locator("#change"), page.locator("#changes button")
    expect(change).to_have_text("Accuracy went from 40.0% to 80.0% on 5 problems: +40.00 points")
    expect(buttons).to_have_text(["0 lost", "2 learnt +40.00 points", "3 unchanged"])
    page.select_option("#from", "5")
    expect(change).to_contain_text("from 60.0% to 80.0% on 5 problems: +20.00 points")
    expect(buttons).to_have_text(["1 lost -20.00 points", "2 learnt +40.00 points", "2 unchanged"])
    buttons.first.click()
    expect(page.locator("#changed td")).to_have_text(["Problem 1?", "right", "wrong", "lost"])
    page.locator("#changed tbody tr").click()
    expect(page.locator("#pair .response")).to_have_text(["5 1 0r", "10 1 0w"])
    left, right = (page.locator(side).bounding_box() for side in ("#before", "#after"))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    page.select_option("#to", "0")
    expect(page.locator("#pair")).to_be_hidden()
    expect(change).to_contain_text("-20.00 points")


@live_and_saved
def test_the_parts_add_up_with_several_responses_sets_and_judger_errors(made_up, show, is_live):
    rng = random.Random(0)
    for step in (0, 1):
        many = ["".join(rng.choices("rwe", (5, 4, 1), k=7)) for _ in range(40)]
        few = ["rwww", "rrrw", "ww"] if step == 0 else ["wrrr", "rrwr", "rr"]
        made_up.evaluate(step, few=marked(step, *few), many=marked(step, *many, "re"[step] * 7))
    page = show(made_up, is_live=is_live)
    buttons = page.locator("#changes button")
    expect(buttons).to_have_text(["0 lost", "2 learnt +50.00 points", "1 unchanged"])
    page.locator("#changed tbody tr", has_text="1 of 4").click()
    expect(page.locator("#pair .response")).to_have_text(["0 0 1w", "1 0 1r"])
    page.locator("#after button").last.click()
    expect(page.locator("#pair .response")).to_have_text(["0 0 1w", "1 0 3r"])

    page.select_option("#set", "many")
    expect(buttons.last).to_contain_text("1 judged only once")
    before, after = (100 * row["eval/many/accuracy"] for row in made_up.rows.values())
    expect(page.locator("#change")).to_contain_text(f"from {before:.1f}% to {after:.1f}%")
    texts = buttons.all_inner_texts()
    assert sum(int(text.split()[0]) for text in texts) == 41
    parts = map(float, re.findall(r"(\S+) points", " ".join(texts)))
    assert sum(parts) == pytest.approx(after - before, abs=0.015)


def test_an_evaluation_that_the_grid_skips_or_of_another_run_is_compared(tmp_path, show):
    long, other = MadeUpRun(tmp_path / "long"), MadeUpRun(tmp_path / "other")
    for step in range(40):
        long.evaluate(step, default=marked(step, "r" if step == 7 else "w"))
    page = show(long, other.evaluate(3, default=marked("other", "w")))
    expect(page.locator("#grid th.cell")).to_have_count(21)
    page.select_option("#from", label="long, step 7")
    page.select_option("#to", label="other, step 3")
    expect(page.locator("#change b")).to_have_text("-100.00 points")
    page.locator("#changed tbody tr").click()
    expect(page.locator("#pair .response")).to_have_text(["7 0 0r", "other 0 0w"])


def test_rewards_alone_are_compared_by_their_mean(made_up, show):
    for step, rewards in enumerate([(0.5, 2), (1.5, 1.5)]):
        made_up.evaluate(step, default=[sample(n, None, reward=r) for n, r in enumerate(rewards)])
    page = show(made_up)
    expect(page.locator("#change")).to_contain_text("Mean reward went from 1.25 to 1.5")
    expected = ["1 worse -0.25", "1 better +0.5", "0 unchanged"]
    expect(page.locator("#changes button")).to_have_text(expected)


@live_and_saved
def test_each_label_of_a_large_set_shows_all_of_its_problems(made_up, show, is_live):
    for step in (0, 1):
        made_up.evaluate(step, default=[sample(n, n >= 1054) for n in range(1319)])
    page = show(made_up, is_live=is_live)
    page.get_by_role("button", name="265 solved").click()
    page.get_by_role("button", name="Show more of the 265").click()
    expect(page.locator("#grid td.text")).to_have_text([f"Problem {n}?" for n in range(1054, 1319)])
