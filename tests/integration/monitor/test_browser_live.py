"""The dashboard in headless Chromium while runs and servers start, move on, stop and die."""

import signal
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from browser import expect, opened, server_process
from launcher import LAUNCH, actor, actor_logs, launch
from made_up_runs import MadeUpRun, sample, write
from project import CONFIG, lines, train

from xdapo.monitor.dashboard import overview

pytestmark = pytest.mark.reports

# Half of the groups are filtered, and step 2 gets no further than those while `hold` exists.
HOLDING_JUDGER = """
import os, time

def judge(response, answer):
    if int(answer) % 2:
        return False
    while os.path.exists("hold") and os.path.exists("runs/tiny/samples/step-000001.jsonl"):
        open("held", "w").close()
        time.sleep(0.05)
    return sum(response.encode()) % 2 == 0
"""


def test_a_row_that_is_written_while_the_server_answers_reaches_the_page(
    made_up, show, monkeypatch
):
    made_up.evaluate(0, default=[sample(0)])

    def settings_as_text(reader, own=overview.settings_as_text):
        """The server calls this after it has read the metrics."""
        if 1 not in made_up.rows:
            made_up.evaluate(1, default=[sample(0, False, finish="length")])
        return own(reader)

    monkeypatch.setattr(overview, "settings_as_text", settings_as_text)
    page = show(made_up)
    expect(page.locator("#headline b")).to_have_text("0.0%")
    expect(page.locator("#warnings")).to_contain_text("at step 1, 100% of responses are cut off")


@pytest.mark.parametrize("is_live", [True, False])
def test_a_reload_brings_back_the_view_and_the_place(made_up, show, is_live):
    for step in range(3):
        rows = [sample(n, n < 50 * step, response=f"Step {step} & #{n}") for n in range(150)]
        made_up.evaluate(step, a=rows[:1], b=rows)
    page = show(made_up, is_live=is_live)
    menus = {"#set": "b", "#figure": "reward", "#axis": "wall", "#from": "1"}
    menus |= {"#kind": "eval", "#step": "0", "#verdict": "wrong"}
    for menu, value in menus.items():
        page.select_option(menu, value)
    page.locator("#kinds button", has_text="unsolved").click()
    page.locator("#changed tbody tr").first.click()
    page.fill("#search", "& #")
    page.wait_for_function("() => view.search && !isLoading()")
    page.locator("#list button").click()
    page.locator("#list tbody tr").nth(120).click()
    responses = ["Step 1 & #50", "Step 2 & #50", "Step 0 & #120"]
    expect(page.locator(".response")).to_have_text(responses)
    page.evaluate("scrollTo(0, 1500)")
    page.wait_for_function("() => history.state?.top == 1500")
    page.reload()
    expect(page.locator(".response")).to_have_text(responses)
    expect(page.locator("#list .open .start")).to_have_text(responses[-1])
    expect(page.locator("#kinds [aria-pressed=true]")).to_have_text("50 unsolved")
    for field, value in (menus | {"#search": "& #"}).items():
        expect(page.locator(field)).to_have_value(value)
    page.wait_for_function("() => scrollY == 1500")


def test_an_address_with_choices_that_no_longer_exist_shows_the_defaults(made_up, show):
    made_up.train(1, [sample(0)]).evaluate(1, default=[sample(0)])
    names = "run set axis seeds figure label from to change pair kind step verdict fate response"
    page = show(made_up, query="?" + "&".join(f"{name}=constructor" for name in names.split()))
    expect(page.locator("#count")).to_have_text("1 of 1")
    expect(page.locator("#grid td.text")).to_have_count(1)


def test_a_new_step_leaves_the_focus_where_it_is(made_up, show):
    def add(step):
        rows = [sample(n, step > 0, response=f"Step {step}") for n in range(3)]
        made_up.train(step, rows).evaluate(step, default=rows)

    add(0)
    add(1)
    page = show(made_up)
    places = ["#kinds button", "#grid .cell button", "#changes button", "#changed tbody tr"]
    for step, selector in enumerate([*places, "#list tbody tr", "#search"], 2):
        page.locator(selector).first.focus()
        add(step)
        expect(page.locator("#grid th.cell").last).to_have_text(str(step))
        expect(page.locator("#step option").nth(1)).to_have_text(str(step))
        page.wait_for_function("() => !isLoading()")
        expect(page.locator(selector).first).to_be_focused()
    expect(page.locator("#list .start").first).to_have_text("Step 5")
    page.select_option("#step", "")
    expect(page.locator("#list .start").first).to_have_text("Step 7")


def test_the_page_says_since_when_its_server_or_its_run_is_silent_and_what_to_do(browser, tmp_path):
    run, status = tmp_path / "runs/soon", {"state": "running", "updated": time.time() + 600}
    with (
        server_process(run) as (server, address),
        opened(browser, address, timezone_id="UTC") as page,
    ):
        state, offline = page.locator(".state"), page.locator("#offline")
        expect(state).to_have_text("waiting for the run")
        MadeUpRun(run).train(1, [sample(0)])
        write(run / "status.json", [status])
        expect(state).to_have_text("running")
        for stop in (signal.SIGSTOP, signal.SIGKILL):
            server.send_signal(stop)
            expect(offline).to_contain_text(f"has not answered since {time.gmtime().tm_mday} ")
            expect(offline).to_contain_text("Check that `xdapo dashboard` still runs")
            expect(page.locator("#link")).to_have_text("no connection")
            expect(state).to_have_text("running when last seen")
            if stop == signal.SIGSTOP:
                server.send_signal(signal.SIGCONT)
                expect(page.locator("#link")).to_have_text("live")
                expect(offline).to_be_hidden()
        write(run / "status.json", [status | {"updated": 1_767_268_800}])
        with server_process(run, port=urlsplit(address).port):
            expect(state).to_have_text("no sign of life")
            expect(page.locator(".advice")).to_contain_text("silent since 1 Jan 2026, 12:00:00")
            expect(page.locator(".advice")).to_contain_text("run the same command again")


@pytest.mark.usefixtures("project")
def test_a_step_that_was_interrupted_is_marked_and_is_whole_after_the_resume(show):
    Path("tiny.py").write_text(HOLDING_JUDGER + CONFIG.replace("judger=starts_low", "judger=judge"))
    Path("hold").touch()
    overrides = ["steps=2", "evaluator=none", "schedule.oversample=0"]
    overrides += ["judger.cut_off=judge", "judger.workers=64"]
    with launch([*LAUNCH, *overrides]) as run:
        page = show(Path("runs/tiny"))
        while not Path("held").exists() and run.process.poll() is None:
            time.sleep(0.1)
        expect(page.locator("#runs")).to_contain_text("1 of 2")
        time.sleep(1)  # for the groups that are not held
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 75, run.output
    partial = len(lines("samples/step-000002.jsonl"))
    assert partial
    expect(page.locator(".advice")).to_contain_text("Stopped since")
    page.select_option("#step", label="2 (unfinished)")
    expect(page.locator("#count")).to_have_text(f"{partial} of {partial}")
    expect(page.locator("#unfinished")).to_be_visible()
    Path("hold").unlink()
    assert train(*overrides) == 0
    whole = len(lines("samples/step-000002.jsonl"))
    assert whole > partial
    expect(page.locator("#count")).to_have_text(f"{whole} of {whole}")
    expect(page.locator("#unfinished")).to_be_hidden()


@pytest.mark.usefixtures("project")
def test_a_run_on_ray_is_followed_from_its_launch_until_it_is_killed(browser):
    on_ray = ["resources.workers_per_node=2", "schedule=disaggregated", "steps=100000"]
    with (
        launch([*LAUNCH, *on_ray, "trainer.lr=1e-4", "filter=none"]) as run,
        server_process("runs/tiny") as (_, address),
        opened(browser, address) as page,
    ):
        run.wait_for("step 3/")
        assert actor("rank-0")[0].pid != actor("engine-0")[0].pid, actor_logs()
        expect(page.locator(".state")).to_have_text("running")
        expect(page.locator("#runs .summary")).to_contain_text("data.jsonl")
        expect(page.locator("#change")).to_contain_text("on 16 problems")
        page.locator("#list tbody tr").first.click()
        expect(page.locator("#sample")).to_contain_text("weights of step")
        run.process.kill()
        expect(page.locator(".state")).to_have_text("no sign of life")
        rows = lines("metrics.jsonl")
        expect(page.locator("#runs")).to_contain_text(f"{rows[-1]['step']} of 100000")
        accuracy = [row["eval/accuracy"] for row in rows if "eval/accuracy" in row][-1]
        shown = float(page.inner_text("#headline b").removesuffix("%"))
        assert shown == pytest.approx(100 * accuracy, abs=0.06)
        assert run.survivors(within_s=30) == []
