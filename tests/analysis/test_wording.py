"""Advice is data: the catalogue has the words, a table has each program's settings, and levers bring their own."""

import ast
import contextlib
import string

import pytest
from msgspec.structs import replace

from paddle_trainer.analysis.findings.diagnosis import Advice, Diagnosis, word_finding
from paddle_trainer.analysis.wording import Message, say
from paddle_trainer.analysis.wording.english import CATALOGUE
from paddle_trainer.analysis.wording.programs import ProgramKind, SettingName, kind_of_program
from paddle_trainer.levers import LEVERS
from paddle_trainer.levers.base import Lever
from paddle_trainer.levers.pricing import Saving
from paddle_trainer.trace import records
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding, summary_of
from tests.report import runs
from tests.support.isolation import REPOSITORY

SOURCES = [
    ast.parse(path.read_text("utf-8"))
    for folder in ("analysis", "report")
    for path in (REPOSITORY / "paddle_trainer" / folder).rglob("*.py")
    if path.parent.name != "english"
]


def calls_with_a_key(name):
    for node in (node for source in SOURCES for node in ast.walk(source)):
        is_call = isinstance(node, ast.Call) and getattr(node.func, "id", None) == name
        if is_call and isinstance(node.args[0], ast.Constant):
            yield node.args[0].value, {keyword.arg: keyword.value for keyword in node.keywords}


def fields_of(key):
    template = CATALOGUE[key]
    forms = template if isinstance(template, tuple) else (template,)
    fields = {field for form in forms for _, field, _, _ in string.Formatter().parse(form) if field}
    return fields | ({"count"} if len(forms) > 1 else set())


def test_every_message_has_a_template_and_gives_its_figures():
    added_later = {"growth": {"first", "last"}, "stall": {"ranks", "count", "others", "place", "line", "time"}}
    calls = list(calls_with_a_key("Message"))
    assert len(calls) > 100
    for key, figures in calls:
        assert figures.keys() <= fields_of(key), key
        assert fields_of(key) - figures.keys() <= added_later.get(key.partition(".")[0], set()), key


def test_every_piece_of_advice_has_a_template_and_gives_its_figures():
    calls = [(key, keywords) for key, keywords in calls_with_a_key("Advice") if not key.startswith("lever.")]
    assert len(calls) > 50
    for key, keywords in calls:
        needed = fields_of(f"advice.{key}") - {"settings", "saving"}
        assert bool(needed) == ("figures" in keywords), key
        if isinstance(keywords.get("figures"), ast.Dict):
            assert {name.value for name in keywords["figures"].keys} == needed, key


def test_no_advice_in_the_catalogue_is_unused():
    constants = {node.value for source in SOURCES for node in ast.walk(source) if isinstance(node, ast.Constant)}
    advice = {key.removeprefix("advice.") for key in CATALOGUE if key.startswith("advice.")}
    assert advice - constants == set()


def test_braces_in_a_name_are_shown_and_never_filled():
    assert say(Message("oom.layer", layer="{size}")) == "in the layer {size}"


ADVICE = [
    Advice("accumulate", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}),
    Advice("lever.micro_batch_size", {"micro_batch_size": 2}, Saving(3 * MIB, uncertainty=0)),
    Advice("fewer_workers", {"dataloader_num_workers": 1}),
    Advice("find_holder"),
]


def remedies_for(program):
    return word_finding(Diagnosis("near_limit", "warning", [], ADVICE, {}), program).remedies


def test_the_same_advice_is_put_in_the_terms_of_each_program():
    header = runs.header()
    ours = remedies_for(kind_of_program(header))
    assert [remedy.settings for remedy in ours] == [advice.settings for advice in ADVICE]
    assert ours[1].text == "micro_batch_size=2 runs the same batch in parts and saves 3.0 MiB."

    stock = replace(header, model=replace(header.model, has_our_arguments=False))
    for software, module in (({}, "paddle_trainer,"), ({"paddleformers": "1.0"}, "paddle_trainer.formers,")):
        *same, first_step = remedies_for(kind_of_program(replace(stock, software=software)))
        assert same == ours and first_step.id == "our_arguments" and f"from {module}" in first_step.text

    workers, holder = remedies_for(kind_of_program(replace(header, has_trainer=False)))
    assert (workers.id, workers.settings) == ("num_workers", {"num_workers": 1})
    assert workers.text == "num_workers=1 in the DataLoader makes fewer copies of the data."
    assert holder.id == "find_holder" and "the loop keeps" in holder.text


def test_a_table_is_all_that_another_kind_of_program_needs():
    toolkit = ProgramKind({"dataloader_num_workers": SettingName("Train.loader.num_workers")}, {"find_holder": None})
    [remedy] = remedies_for(toolkit)
    assert remedy.settings == {"Train.loader.num_workers": 1}
    assert remedy.text == "Train.loader.num_workers=1 makes fewer copies of the data."


@pytest.mark.parametrize(("signal", "remedy"), [("SIGHUP", "keep_terminal"), ("SIGXCPU", "more_cpu_time")])
def test_a_program_without_a_trainer_is_told_what_its_signal_means(tmp_path, signal, remedy):
    run = [*runs.unfinished(runs.training()), records.Stacks(threads=[], signal=signal)]
    summary = summary_of(tmp_path, run, has_trainer=False, process=runs.dead_process())
    assert [each.id for each in finding(summary, "killed").remedies] == [remedy]


class Compress(Lever):
    setting = "activation_bits"
    advice = "{settings} compresses activations{saving}."

    def values(self, work):
        return [None, 8]

    def applied(self, value, target):
        return contextlib.nullcontext()

    def saving(self, value, work, memory):
        return Saving(0.75 * memory.in_pass, uncertainty=0)


@pytest.fixture
def trial_lever():
    LEVERS.append(Compress())
    yield
    LEVERS.pop()


def test_a_new_lever_is_advised_with_its_own_words_and_price_until_it_is_in_use(tmp_path, trial_lever):
    best = finding(summary_of(tmp_path), "dominant_part").remedies[0]
    assert (best.id, best.settings, best.saves_bytes) == ("activation_bits", {"activation_bits": 8}, 150 * MIB)
    assert best.text == "activation_bits=8 compresses activations and saves 150.0 MiB."

    ran_out = summary_of(tmp_path, runs.unfinished(runs.training(), "out_of_memory"))
    assert finding(ran_out, "out_of_memory").remedies[-1].settings == {"micro_batch_size": 1, "activation_bits": 8}

    chosen = records.MicroBatch(
        stage="train", step=5, size=4, reason="out_of_memory", other_settings={"activation_bits": 8}
    )
    [fitted] = finding(summary_of(tmp_path, [chosen, *runs.training()]), "dominant_part").remedies
    assert fitted.settings == {"activation_bits": 8}

    in_use = summary_of(tmp_path, arguments={"per_device_train_batch_size": 4, "activation_bits": 8})
    assert "activation_bits" not in finding(in_use, "dominant_part").advice
