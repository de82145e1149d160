"""The dashboard's charts, settings and layout in headless Chromium."""

import pytest
from browser import expect, traces
from made_up_runs import MadeUpRun, sample

pytestmark = pytest.mark.reports

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def points(trace):
    return dict(zip(trace["x"], trace["y"], strict=True))


def test_seeds_with_gaps_at_different_steps_are_drawn_as_a_mean_or_apart(tmp_path, show):
    runs = [MadeUpRun(tmp_path / f"seed{seed}", seed=seed) for seed in range(2)]
    for step in range(1, 5):
        for seed, run in enumerate(runs):
            value = step if step % 2 == seed else None
            run.record(step, {"rollout/reward": value, "eval/reward": value})
    page = show(*runs)
    for chart in ("#evaluation .plot", "#training .plot"):
        assert points(traces(page, chart)[-1]) == {1: 1, 2: 2, 3: 3, 4: 4}
    page.select_option("#seeds", "apart")
    expect(page.locator("#legend > span")).to_have_text(["seed0", "seed1"])
    page.wait_for_function("() => document.querySelector('#training .plot').data.length == 2")
    first, second = traces(page, "#training .plot")
    assert (points(first), points(second)) == ({2: 2, 4: 4}, {1: 1, 3: 3})
    assert first["line"]["color"] != second["line"]["color"]


@pytest.mark.parametrize("kept", [0, 2, 4])
def test_a_flat_share_is_drawn_between_none_and_all(made_up, show, kept):
    for step in (1, 2):
        made_up.record(step, {"rollout/groups_judged": 4, "rollout/groups_kept": kept})
    page, chart = show(made_up), "#training .card:has-text('Groups kept') .plot"
    assert traces(page, chart)[0]["y"] == [kept / 4] * 2
    expect(page.locator(f"{chart} .ytick")).to_have_text(["0%", "50%", "100%"])


@pytest.mark.parametrize("is_live", [True, False])
def test_a_single_run_shows_its_model_data_and_settings_without_secrets(tmp_path, show, is_live):
    run = MadeUpRun(
        tmp_path,
        model={"path": "<b>Qwen</b>", "lora": {"rank": 8}},
        data={"train": ["a.jsonl", {"path": "b.csv", "weight": 2}]},
        evaluator={"every": 5, "sets": {"aime": {"data": {"path": "aime.jsonl"}}, "own": {}}},
        judger={"kind": "math"},
        engine={"args": {"hf_token": "hush"}},
        trainer={"lr": 2e-5},
    )
    page = show(run.train(1, []), is_live=is_live)
    expect(page.locator("#runs .summary dd")).to_have_text(
        [
            "<b>Qwen</b>, with LoRA of rank 8",
            "a.jsonl, b.csv",
            "aime: aime.jsonl; own: held out from the training data",
            "math",
        ]
    )
    expect(page.locator("#settings")).to_contain_text('engine.args.hf_token"(hidden)"')
    assert "hush" not in page.content()
    page.fill("#setting-filter", "LR")
    expect(page.locator("#settings td")).to_have_text(["trainer.lr", "2e-05"])


@pytest.mark.parametrize("width", [390, 1024])
def test_a_swipe_on_a_chart_scrolls_the_page(made_up, show, width):
    for step in range(9):
        made_up.evaluate(step, default=[sample(n, n < step) for n in range(9)])
    page = show(made_up, **PHONE | {"viewport": {"width": width, "height": 800}})
    traces(page, "#evaluation .plot")
    plot = page.locator("#evaluation .plot")
    ranges = "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]"
    before, box = plot.evaluate(ranges), plot.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 40
    session = page.context.new_cdp_session(page)
    for kind, moved in [("touchStart", 0), *(("touchMove", n) for n in range(10, 130, 10))]:
        touch = {"x": x + moved / 3, "y": y - moved}
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [touch]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function("() => scrollY > 50")
    assert plot.evaluate(ranges) == before


def test_a_phone_has_the_newest_column_and_its_problem_in_view(tmp_path, show):
    run = MadeUpRun(tmp_path / ("long_name_" * 8), model={"path": "m" * 200})
    rows = [sample(n, problem=f"{n} " + "word" * 99, response="x" * 999) for n in range(3)]
    for step in range(20):
        run.evaluate(step, default=rows)
    page = show(run.train(19, rows), **PHONE, query="?pair=id0&response=0")
    for newest in (19, 20):
        run.evaluate(newest, default=rows)
        heading = page.locator("#grid th.cell").last
        expect(heading).to_have_text(str(newest))
        problem, cell = page.locator("#grid td.text").first.bounding_box(), heading.bounding_box()
        assert (
            0 <= problem["x"] < problem["x"] + problem["width"] <= cell["x"] < 390 - cell["width"]
        )
    expect(page.locator(".response")).to_have_count(3)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#list").evaluate("box => box.scrollWidth <= box.clientWidth")


def test_resting_and_a_teacher_have_charts_only_in_the_runs_that_use_them(tmp_path, show):
    run, figures = MadeUpRun(tmp_path / "run"), {"rollout/rest_saving": 1.5, "rollout/rested": 7}
    for step in (1, 2):
        run.record(step, figures | {"rollout/reward": None, "rollout/accuracy": None})
    charts = show(run).locator("#training")
    expect(charts.get_by_text("Times fewer tokens by resting")).to_be_visible()
    expect(charts.get_by_text("KL to the teacher")).to_be_hidden()
    expect(charts.get_by_text("Reward", exact=True)).to_be_hidden()
    run.record(3, {"train/teacher_kl": 0.4})
    expect(charts.get_by_text("KL to the teacher")).to_be_visible(timeout=15_000)
