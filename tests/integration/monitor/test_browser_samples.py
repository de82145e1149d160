"""The dashboard's samples in headless Chromium: the list, its filters, search, and one response."""

import tarfile

import pytest
from browser import expect
from made_up_runs import MadeUpRun, sample, write
from paths import TESTS
from project import lines

pytestmark = pytest.mark.reports

live_and_saved = pytest.mark.parametrize("is_live", [True, False])
CHOOSE = "Choose a response to read it."
TURNS = [
    {"role": "assistant", "content": "I guess 50.", "reward": -0.25},
    {"role": "tool", "content": "<b>Higher</b>"},
    {"role": "user", "content": "So far: above 50.", "sequence": 1},
    {"role": "assistant", "content": "I guess 75.", "reward": 0, "sequence": 1},
]


@live_and_saved
def test_search_finds_the_text_as_typed_in_problems_and_whole_responses(made_up, show, is_live):
    rows = [
        sample(0, problem="Où est l'ÉTÉ?"),
        sample(1, response="So " * 200 + "\\boxed{\\frac{1}{2}} (a+b)* & 50% #1"),
        sample(2, False, response='Wait,\nno: "答案" <i>'),
        sample(3, response="wait, no", versions=[[0, 1], [1, 2]], version_starts=[0, 2]),
    ]
    page = show(made_up.train(1, rows), is_live=is_live)
    starts = page.locator("#list .start")
    expect(starts).to_have_text([row["response"][:120] for row in rows])
    for text, found in {
        "l'été": [0],
        "\\frac{1}{2}} (a+b)* & 50% #1": [1],
        '"答案" <i>': [2],
        "?Response": [],
        "WAIT, no": [2, 3],
        ".*": [],
        "": [0, 1, 2, 3],
        "wait": [2, 3],
    }.items():
        page.fill("#search", text)
        page.wait_for_function("text => view.search === text", arg=text)
        expect(page.locator("#count")).to_have_text(f"{len(found)} of 4")
        expect(starts).to_have_text([rows[n]["response"][:120] for n in found])
    page.select_option("#verdict", "right")
    starts.click()
    expect(page.locator("#sample mark")).to_have_text(["wa", "it"])


@live_and_saved
def test_an_episode_shows_as_turns_with_rewards_and_is_searched(made_up, show, is_live):
    made_up.train(
        1, [sample(0, conversation=TURNS), sample(1, turns=2)]
    )  # an older run has a count
    made_up.evaluate(0, default=[sample(0, False, conversation=TURNS[:1])])
    page = show(made_up.evaluate(1, default=[sample(0, conversation=TURNS)]), is_live=is_live)
    expect(page.locator("#list .start")).to_have_text(["I guess 50.", "Response 1."])
    page.locator("#list tbody tr").last.click()
    expect(page.locator("#response pre")).to_have_text("Response 1.")
    page.fill("#search", "<b>higher")
    expect(page.locator("#count")).to_have_text("1 of 2")
    page.locator("#list tbody tr").click()
    expect(page.locator("#sample mark")).to_have_text("<b>Higher")
    page.locator("#changed tbody tr").click()
    for box in ("#sample", "#after"):
        expect(page.locator(f"{box} .turn pre")).to_have_text([turn["content"] for turn in TURNS])
        expect(page.locator(f"{box} .turn b")).to_have_text([turn["role"] for turn in TURNS])
        expect(page.locator(f"{box} .reward")).to_have_text(["reward -0.25", "reward 0"])
        expect(page.locator(f"{box} .sequence + .turn pre")).to_have_text(["So far: above 50."])
    expect(page.locator("#before .turn")).to_have_count(1)


def test_a_response_is_under_every_verdict_that_fits_it(made_up, show):
    rows = [
        sample(0, finish="length"),
        sample(1, False, finish="length", answer=""),
        sample(2, None, finish="length", error="timed out"),
        sample(3, False, answer=""),
        sample(4, None, finish="length", answer="", reward=0.5),
    ]
    page = show(made_up.train(1, rows))
    expect(page.locator("#count")).to_have_text("5 of 5")
    for verdict, found in {
        "cut off": [0, 1, 2, 4],
        "no answer": [1, 3, 4],
        "right": [0],
        "wrong": [1, 3],
        "error": [2],
        "none": [4],
    }.items():
        page.select_option("#verdict", verdict)
        expect(page.locator("#list .start")).to_have_text([f"Response {n}." for n in found])


def test_an_open_response_never_stays_beside_another_list(tmp_path, show):
    runs = [MadeUpRun(tmp_path / name) for name in "ab"]
    for run in runs:
        for step in (1, 2):
            rows = [sample(n, response=f"{run.path.name} {step} {n}") for n in range(2)]
            run.train(step, rows).evaluate(step, x=rows, y=rows)
    page = show(*runs)
    for menu, value in [
        ("#step", "1"),
        ("#run", "1"),
        ("#kind", "eval"),
        ("#set", "y"),
        ("#verdict", "wrong"),
    ]:
        page.locator("#list tbody tr").first.click()
        expect(page.locator("#response pre")).to_have_text(page.inner_text("#list .open .start"))
        page.select_option(menu, value)
        expect(page.locator("#sample")).to_have_text(CHOOSE)
        expect(page.locator("#list .open")).to_have_count(0)
    for cell, response in ((0, "b 1 0"), (3, "b 2 1")):
        page.locator("#grid .cell button").nth(cell).click()
        expect(page.locator("#response pre")).to_have_text(response)


def test_a_late_answer_does_not_replace_the_response_that_was_chosen_since(made_up, show):
    page, held = show(made_up.train(1, [sample(0), sample(1)])), []
    page.route("**/sample/0/step-000001/0?*", lambda route: held.append(route))
    page.locator("#list tbody tr").first.click()
    page.locator("#list tbody tr").last.click()
    expect(page.locator("#response pre")).to_have_text("Response 1.")
    with page.expect_request_finished(lambda request: "/sample/" in request.url):
        held[0].continue_()
    page.wait_for_event("requestfinished", lambda request: request.url.endswith("states"))
    expect(page.locator("#response pre")).to_have_text("Response 1.")


def test_a_step_that_is_written_again_keeps_its_open_response_and_its_search(made_up, show):
    made_up.train(1, [sample(0)])
    write(made_up.path / "samples/step-000002.jsonl", [sample(1, fate="filtered")])
    page = show(made_up, query="?search=response")
    expect(page.locator("#unfinished")).to_contain_text("Step 2 is unfinished")
    page.locator("#list tbody tr").click()
    made_up.train(2, [sample(20, fate="filtered"), sample(1, fate="filtered"), sample(3)])
    expect(page.locator("#list .start")).to_have_text([f"Response {n}." for n in (3, 20, 1)])
    expect(page.locator("#list .open .start")).to_have_text("Response 1.")
    expect(page.locator("#response pre")).to_have_text("Response 1.")
    expect(page.locator("#unfinished")).to_be_hidden()


def test_the_saved_page_of_long_responses_opens_on_trained_ones_and_has_every_problem(
    made_up, show
):
    long = {"response": "First. " + "Hmm. " * 12_000 + "Last."}
    made_up.train(
        1, [sample(n, fate="filtered" if n < 150 else "trained", **long) for n in range(200)]
    )
    made_up.evaluate(1, default=[sample(n, **long) for n in range(30) for _ in range(4)])
    page = show(made_up, is_live=False)
    expect(page.locator("#count")).to_contain_text("from 200 in the run folder")
    assert page.locator("#list td:last-child").all_inner_texts()[49:51] == ["trained", "filtered"]
    page.locator("#list tbody tr").first.click()
    expect(page.locator("#response")).to_contain_text("characters left out")
    expect(page.locator("#response")).to_contain_text("Last.")
    page.select_option("#kind", "eval")
    assert len(set(page.locator("#list td.text .quiet").all_inner_texts())) == 30


@live_and_saved
def test_the_chosen_set_has_the_list_and_one_that_is_cut_off_has_a_warning(made_up, show, is_live):
    cut_off = [sample(n, False, finish="length", response="Cut") for n in range(2)]
    made_up.evaluate(0, math=[sample(n) for n in range(3)], aime=cut_off)
    page = show(made_up, is_live=is_live, query="?kind=eval")
    expect(page.locator("#warnings p")).to_have_text(
        "In the evaluation of aime at step 0, 100% of responses are cut off at the limit. "
        "Raise evaluator.sets.aime.max_tokens."
    )
    expect(page.locator("#count")).to_have_text("3 of 3")
    page.select_option("#set", "aime")
    expect(page.locator("#list .start")).to_have_text(["Cut", "Cut"])
    expect(page.locator("#count")).to_have_text("2 of 2")
    page.click("#one-set")
    expect(page.locator("#count")).to_have_text("5 of 5")


@pytest.mark.parametrize("name", ["format-1", "format-2", "release-0cdb1cb", "format-3"])
def test_a_folder_of_an_earlier_release_shows_whole(name, tmp_path, show):
    with tarfile.open(TESTS / f"run_folders/{name}.tar.gz") as folders:
        folders.extractall(tmp_path, filter="data")
    page = show(run := tmp_path / "runs/tiny")
    count = len(lines("samples/step-000003.jsonl", run))
    expect(page.locator("#count")).to_have_text(f"{count} of {count}")
    expect(page.locator("#runs .summary")).to_contain_text("Training datadata.jsonl")
    expect(page.locator("#change")).to_contain_text("on 2 problems")
    page.locator("#grid .cell button").first.click()
    expect(page.locator("#sample")).to_contain_text(
        "Episode" if name == "format-3" else "weights of step 0"
    )
