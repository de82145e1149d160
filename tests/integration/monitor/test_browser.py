"""The dashboard in headless Chromium, on real runs."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from browser import expect, opened, saved_page, serving, traces
from launcher import LAUNCH
from project import CONFIG, lines

pytestmark = pytest.mark.reports

HOSTILE = "</script><img src=x onerror=alert(1)><script>alert(2)</script><!--<b>\x1b[31m"
SHOWN = HOSTILE.replace("\x1b", "\u241b")
# The run waits for the test between its second and third steps.
JUDGER = f"""
import os, time
from xdapo import Verdict

def judge(response, answer):
    while os.path.exists("runs/tiny/samples/eval-000002.jsonl") and not os.path.exists("go"):
        time.sleep(0.05)
    right = response[:1] in tuple("01234")
    return Verdict(right, right, parts={{{HOSTILE!r}: 0.5}}, answer={HOSTILE!r} + response[:1])
"""


@pytest.fixture(scope="module")
def launched(tmp_path_factory, model_dir):
    folder = tmp_path_factory.mktemp("project")
    rows = [{"question": f"{n} {HOSTILE}", "answer": HOSTILE} for n in range(100)]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "tiny.py").write_text(JUDGER + CONFIG.replace("judger=starts_low", "judger=judge"))
    (folder / "runs/tiny").mkdir(parents=True)
    environment = os.environ | {"MODEL_PATH": str(model_dir), "DATA_PATH": "data.jsonl"}
    command = [*LAUNCH, "data.max_prompt_tokens=128", "sampler.samples=3", "trainer.lr=1e-3"]
    with subprocess.Popen(command, cwd=folder, env=environment) as process:
        yield folder, process
        process.kill()


@pytest.fixture
def run(launched):
    folder, process = launched
    (folder / "go").touch()
    assert process.wait(120) == 0
    return folder / "runs/tiny"


def plotted(page, selector):
    return traces(page, selector)[-1]


def test_a_live_page_sees_a_new_step_arrive(browser, launched):
    folder, process = launched
    with serving(folder / "runs/tiny") as address, opened(browser, address) as page:
        expect(page.locator("#headline")).to_contain_text("step 2")
        expect(page.locator("#runs")).to_contain_text("running")
        expect(page.locator("#runs")).to_contain_text("Time left")
        (folder / "go").touch()
        expect(page.locator("#runs")).to_contain_text("3 of 3")
        expect(page.locator("#runs")).to_contain_text("finished")
        expect(page.locator("#headline")).to_contain_text("step 3")
        rows = lines("metrics.jsonl", folder / "runs/tiny")
        expect(page.locator("#headline b")).to_have_text(f"{rows[-1]['eval/accuracy']:.1%}")
        page.wait_for_function("() => $('evaluation-chart').plot.data?.at(-1).x.length == 3")
        rewards = plotted(page, "#training .plot")
        assert rewards["y"] == pytest.approx([row["rollout/reward"] for row in rows[1:]], rel=1e-3)
        assert process.wait(60) == 0


@pytest.mark.parametrize("is_live", [True, False])
def test_samples_are_filtered_and_opened_and_markup_shows_as_text(browser, run, is_live):
    with serving(run) as address:
        address = address if is_live else (run / "dashboard.html").as_uri()
        with opened(browser, address) as page:
            expect(page.locator("#list tbody tr").first).to_be_visible()
            page.select_option("#step", "2")
            saved = lines("samples/step-000002.jsonl", run)
            for verdict, fate in (("wrong", "filtered"), ("right", "trained")):
                page.select_option("#verdict", verdict)
                page.select_option("#fate", fate)
                own = [s for s in saved if (s["correct"], s["fate"]) == (verdict == "right", fate)]
                expect(page.locator("#count")).to_have_text(f"{len(own)} of {len(saved)}")
            page.locator("#list tbody tr").first.click()
            expect(page.locator("#sample")).to_contain_text(f"Reward part: {SHOWN}")
            assert page.locator("#sample").text_content().count(SHOWN) == 4
            assert page.locator("#response pre > span").count() == len(own[0]["versions"])

            assert SHOWN in page.locator("#grid td.text").first.text_content()
            page.locator("#grid .cell button").first.click()
            expect(page.locator("#count")).to_have_text("1 of 16")
            expect(page.locator("#sample")).to_contain_text("weights of step 0")
            for plot in page.locator(".plot").all():
                plot.scroll_into_view_if_needed()
                expect(plot.locator(".main-svg").first).to_be_visible()
            assert page.locator("img").count() == 0


def test_a_response_shows_which_weights_wrote_which_stretch(browser, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    stretches = {"versions": [[0, 4], [1, 9]], "version_starts": [0, 4]}
    sample = lines("samples/step-*", run)[0] | {"response": f"one {HOSTILE}", **stretches}
    (copy / "samples/step-000009.jsonl").write_text(json.dumps(sample) + '\n{"torn": ')
    with serving(copy) as address, opened(browser, address) as page:
        page.locator("#list tbody tr").click()
        expect(page.locator("#response pre > span")).to_have_count(2)
        assert page.locator("#response pre > span").all_text_contents() == ["one ", SHOWN]


def test_a_saved_page_says_when_it_was_saved_and_does_not_claim_to_be_running(
    browser, run, tmp_path, monkeypatch
):
    copy, noon = shutil.copytree(run, tmp_path / "killed"), 1_767_268_800
    status = {"state": "running", "updated": noon, "total_steps": 9}
    (copy / "status.json").write_text(json.dumps(status))
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: noon)
        saved_page(copy)
    with opened(browser, (copy / "dashboard.html").as_uri(), timezone_id="UTC") as page:
        expect(page.locator("#link")).to_have_text("saved 1 Jan 2026, 12:00")
        expect(page.locator(".state")).to_have_text("running when saved")
        expect(page.locator("#runs")).to_contain_text("Was due to end1 Jan 2026")
        expect(page.locator("#runs")).not_to_contain_text("Time left")


def test_a_seed_that_is_ahead_is_drawn_past_the_mean(browser, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "behind")
    config = json.loads((copy / "config.json").read_text())
    config["experiment"]["seed"] = 9
    (copy / "config.json").write_text(json.dumps(config))
    (copy / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines("metrics.jsonl", run)[:3])))
    with serving(run, copy) as address, opened(browser, address) as page:
        assert plotted(page, "#evaluation .plot")["x"] == [0, 2]
        assert page.evaluate("$('evaluation-chart').plot.data[0].x") == [2, 3]


def test_runs_are_overlaid_by_step_or_time_with_their_differences(browser, run, tmp_path):
    folders = [run]
    for name, change in (("seed", {"seed": 9}), ("<img src=x>", {"steps": HOSTILE})):
        folders.append(copy := shutil.copytree(run, tmp_path / name))
        config = json.loads(Path(copy, "config.json").read_text())
        config["experiment"] |= change
        Path(copy, "config.json").write_text(json.dumps(config))
    narrow = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    with serving(*folders) as address, opened(browser, address, **narrow) as page:
        expect(page.locator("#differences tbody td:first-child")).to_have_text(["steps", "seed"])
        expect(page.locator("#evaluation .legend")).to_contain_text("mean and range of the seeds")
        assert plotted(page, "#evaluation .plot")["x"] == [0, 2, 3]
        page.select_option("#axis", "wall")
        page.wait_for_function("() => $('evaluation-chart').plot.data.at(-1).x[0] > 0")
        page.locator("#evaluation .plot").hover()
        expect(page.locator("#evaluation .hoverlayer")).to_contain_text("<img src=x>")
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def with_metrics(run, folder, change):
    """Returns a copy of the run with `change(row)` in place of each row of metrics."""
    if not folder.exists():
        shutil.copytree(run, folder)
    rows = [change(row) for row in lines("metrics.jsonl", run)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    saved_page(folder)
    return folder


def with_parts(run, folder, parts):
    """Returns a copy of the run with only these reward parts, each given by step."""

    def change(row):
        rest = {key: value for key, value in row.items() if not key.startswith("rollout/parts/")}
        step = row["step"]
        return rest | {f"rollout/parts/{k}": v[step] for k, v in parts.items() if step in v}

    return with_metrics(run, folder, change)


def part_curves(page, place):
    """Returns the points of each run's curve in one reward part's chart."""
    drawn = traces(page, f"#parts .card:nth-child({place + 1}) .plot")
    return [dict(zip(trace["x"], trace["y"], strict=True)) for trace in drawn]


def test_each_reward_part_has_a_curve_in_the_saved_page_and_its_name_shows_as_text(
    browser, run, tmp_path
):
    parts = {HOSTILE: {1: 0.5, 3: -2}, "math/accuracy": {1: 0, 2: 0.25, 3: 1}}
    copy = with_parts(run, tmp_path / "run", parts)
    with opened(browser, (copy / "dashboard.html").as_uri()) as page:
        expect(page.locator("#parts h3")).to_have_text([SHOWN, "math/accuracy"])
        assert [part_curves(page, n) for n in range(2)] == [[curve] for curve in parts.values()]
        assert page.locator("img").count() == 0


def test_reward_parts_appear_in_a_live_page_of_several_runs_once_there_are_any(
    browser, run, tmp_path
):
    first, second = (with_parts(run, tmp_path / name, {}) for name in "ab")
    with serving(first, second) as address, opened(browser, address) as page:
        expect(page.locator("#training")).to_contain_text("Sampled accuracy")
        expect(page.locator("#parts")).to_be_hidden()
        with_parts(run, first, {HOSTILE: {1: 0.5, 2: 1}})
        with_parts(run, second, {HOSTILE: {2: 0.25}, "length": {2: -1}})
        expect(page.locator("#parts h3")).to_have_text([SHOWN, "length"])
        assert part_curves(page, 0) == [{1: 0.5, 2: 1}, {2: 0.25}]
        assert part_curves(page, 1) == [{2: -1}]
        page.locator("#parts .plot").first.hover()
        expect(page.locator("#parts .hoverlayer").first).to_contain_text(f"a {SHOWN}")
        assert page.locator("img").count() == 0


def test_a_judger_of_rewards_alone_shows_no_accuracy(browser, run, tmp_path):
    def change(row):
        accuracy = 0 if row["step"] == 3 else None  # as an older run with all cut off there
        return row | {key: accuracy for key in row if "accuracy" in key}

    copy = with_metrics(run, tmp_path / "run", change)
    rows = lines("metrics.jsonl", copy)
    with opened(browser, (copy / "dashboard.html").as_uri()) as page:
        expect(page.locator("#grid td.text")).to_have_count(16)
        expect(page.locator("#figure")).to_have_value("reward")
        rewards = [row["eval/reward"] for row in rows if "eval/reward" in row]
        assert plotted(page, "#evaluation .plot")["y"] == pytest.approx(rewards, rel=1e-3)
        rewards = [row["rollout/reward"] for row in rows[1:]]
        assert plotted(page, "#training .plot")["y"] == pytest.approx(rewards, rel=1e-3)
        assert "accuracy" not in page.locator("main").text_content()
        for word in ("solved", "learnt", "right"):
            assert word not in page.locator("#problems").inner_html()
