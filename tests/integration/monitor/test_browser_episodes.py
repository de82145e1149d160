"""The dashboard in headless Chromium on a real run in an environment."""

from pathlib import Path

import pytest
from browser import expect
from project import CONFIG, GAME, lines, train

pytestmark = [pytest.mark.reports, pytest.mark.usefixtures("project")]

# It marks only its wins, and its second level never starts.
FAULTY_GAME = """
class Faulty(Game):
    def reset(self, seed, level):
        if level == 2:
            raise OSError("<b>no</b> board")
        return super().reset(seed, level)

    def step(self, action):
        won = action[:1] in tuple("012")
        return Step("<i>No.</i>", reward=1.0 if won else -0.25, done=won, correct=won or None)

experiment = experiment.replace(
    agent=c.Environment(factory=Faulty, max_turns=2, max_error_rate=0.9),
    evaluator=c.Evaluator(every=1, samples=3, temperature=1.0),
)
"""


def test_a_games_episodes_are_counted_as_the_run_counts_them_and_shown_as_it_played_them(show):
    Path("tiny.py").write_text(CONFIG + GAME + FAULTY_GAME)
    Path("data.jsonl").write_text('{"level": 1}\n{"level": 2}\n' * 45)
    assert train("steps=1", "overlong=none") == 0
    before, after = (row["eval/accuracy"] for row in lines("metrics.jsonl"))
    samples = lines("samples/eval-000001.jsonl")
    failed = [sample for sample in samples if sample["error"]]
    lost = [sample for sample in samples if sample["turns"] == 2 and not sample["correct"]]
    replied = [sample for sample in samples if len(sample["conversation"]) > 1]
    assert 0 < after < 1 and failed and lost
    for is_live in (True, False):
        page = show(Path("runs/tiny").resolve(), is_live=is_live, query="?kind=eval")
        expect(page.locator("#runs .summary")).to_contain_text("EnvironmentFaulty")
        expect(page.locator("#warnings")).to_contain_text(
            f"{len(failed)} of {len(samples)} episodes failed"
        )
        expect(page.locator("#change")).to_contain_text(
            f"Accuracy went from {before:.1%} to {after:.1%}"
        )
        unjudged = len({sample["problem_id"] for sample in failed})
        expect(page.locator("#kinds")).to_contain_text(f"{unjudged} no verdict")
        expect(page.locator("#grid td.text", has_text="no prompt")).to_have_count(unjudged)

        page.select_option("#verdict", "error")
        errors = [f"({sample['error']})" for sample in failed]
        expect(page.locator("#list .start")).to_have_text(errors)
        page.locator("#list tbody tr").first.click()
        expect(page.locator("#sample .failure")).to_contain_text("OSError: <b>no</b> board")
        expect(page.locator("#response p")).to_have_text("The response is empty.")

        page.select_option("#verdict", "")
        page.fill("#search", "<i>no.")
        expect(page.locator("#count")).to_have_text(f"{len(replied)} of {len(samples)}")
        page.locator("#list tbody tr").first.click()
        roles = [turn["role"] for turn in replied[0]["conversation"]]
        expect(page.locator("#sample .turn b")).to_have_text(roles)
        expect(page.locator("#sample .reward").first).to_have_text("reward -0.25")
        expect(page.locator("#sample mark")).to_have_text("<i>No.")
