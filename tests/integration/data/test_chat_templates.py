"""Chat templates in a run: their date, their end of a turn, and an adapter's own."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from project import train
from tiny import CHAT_TEMPLATE, EOS, make_problem, make_tokenizer
from tokenizers.processors import TemplateProcessing

from xdapo import config as c
from xdapo.checkpoint import origin
from xdapo.config.loading import load_experiment
from xdapo.data.chat_template import exported_chat_template
from xdapo.data.prompts import Renderer
from xdapo.orchestrator.setup import prepare

pytestmark = pytest.mark.usefixtures("project")

QUICK = ["schedule=synchronous", "sampler.prompts=2", "evaluator=none"]
OWN = "data.chat_template=own.jinja"


def prepared(*overrides):
    """Returns the model, and the text of a prompt."""
    spec, task = prepare(load_experiment(Path("tiny.py"), [*QUICK, *overrides]))
    return spec.model, spec.model.decode(task.corpus.train[0].prompt)


def as_an_earlier_release_wrote_it(run="runs/tiny"):
    path = Path(run, "config.json")
    stored = json.loads(path.read_text())
    del stored["origin"]
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_resume_and_a_fork_have_the_prompts_of_the_first_day(is_stored, capsys):
    class Then(datetime):
        @classmethod
        def now(cls):
            return cls(datetime.now().year - 1, 5, 21)

    Path("own.jinja").write_text("{{ strftime_now('%-d %b %Y') }}" + CHAT_TEMPLATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(origin, "datetime", Then)
        assert train(*QUICK, OWN, "steps=1") == 0
    if not is_stored:
        as_an_earlier_release_wrote_it()
    assert train(*QUICK, OWN, "steps=2") == 0
    assert "training data" not in capsys.readouterr().err
    fork = ["checkpoint.start_from=runs/tiny/checkpoints/step-1", "work_dir=fork"]
    for overrides in ([], fork):
        assert prepared(OWN, *overrides)[1].startswith(f"21 May {Then.now().year}[user]")
    assert not prepared(OWN, "work_dir=new")[1].startswith(f"21 May {Then.now().year}")


def test_the_stopped_clock_reads_as_transformers_own_would():
    tokenizer, now = make_tokenizer(), datetime(2024, 3, 9, 7, 5)
    tokenizer.chat_template = (
        "\n{% if strftime_now is defined %}{{ strftime_now('%A %-d %B, %H:%M %%d') }}{% endif %}"
        " {{ strftime_now('%d') | int - 1 }} {{ strftime_now(form) }}"
    )
    renderer = Renderer(c.Data(template_kwargs={"form": "%y"}), tokenizer, now=now)
    assert renderer.render(make_problem()) == "\nSaturday 9 March, 07:05 %d 8 24"


@pytest.mark.parametrize(
    ("ending", "stop", "advice"),
    [
        ("<eos>\n", "[]", None),
        ("\n\n", "[]", None),
        ("<end>\n<eos>", "[20]", "sampler.stop=[20,258]"),
        ("<end>\n", "[258]", None),
        ("<end>\n", '["<end>"]', None),
        ("###\n", "[]", 'sampler.stop=["###"]'),
    ],
)
def test_an_end_of_turn_that_stops_nothing_is_warned_of(ending, stop, advice, model_dir, caplog):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<end>"])
    tokenizer.chat_template = CHAT_TEMPLATE.replace("<eos>", ending)
    tokenizer.save_pretrained(shutil.copytree(model_dir, "own"))
    prepared("model.path=own", f"sampler.stop={stop}")
    assert advice in caplog.text if advice else "no stop token" not in caplog.text
    if advice:
        caplog.clear()
        prepared("model.path=own", advice)
        assert "no stop token" not in caplog.text


def test_an_adapter_folder_brings_its_tokenizer_and_stop_ids_but_not_to_a_stored_run():
    Path("own.jinja").write_text("own" + CHAT_TEMPLATE)
    options = [OWN, "sampler.stop=[20]", "model.lora.export=adapter", "work_dir=first"]
    assert train(*QUICK, "steps=1", *options) == 0
    adapter = "model.path=first/hf/final"
    model, prompt = prepared(adapter)
    assert prompt.startswith("own[user]") and model.stop_ids == {EOS, 20}

    assert train(*QUICK, "steps=1", adapter) == 0
    as_an_earlier_release_wrote_it()
    model, prompt = prepared(adapter)
    assert prompt.startswith("[user]") and model.stop_ids == {EOS}

    for path in Path("first/hf/final").glob("tokenizer*"):
        path.unlink()
    assert prepared(adapter, "work_dir=new")[1].startswith("own[user]")


def test_the_export_of_a_run_on_plain_text_has_a_template_that_gives_its_prompts():
    tokenizer, data, problem = make_tokenizer(), c.Data(chat_template=None), make_problem()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<eos> $A", special_tokens=[("<eos>", EOS)]
    )
    problem.messages.insert(0, {"role": "system", "content": "Be brief."})
    [expected] = Renderer(data, tokenizer).encode([problem])
    tokenizer.chat_template = exported_chat_template(data, tokenizer)
    assert tokenizer.apply_chat_template(problem.messages)["input_ids"] == expected.tolist()
    assert tokenizer.decode(expected) == "<eos>Be brief.\n\n?"
