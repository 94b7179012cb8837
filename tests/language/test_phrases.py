"""A message is put into words once, and a trace holds it in no language."""

import gc
import pickle
import re
import weakref

import msgspec
import pytest
from msgspec.structs import replace

from paddle_trainer.analysis.wording import Message
from paddle_trainer.language import Phrase, joined, speaking, tr, tr_plural
from paddle_trainer.trace import records, stored_words
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding, summary_of
from tests.report import runs


def in_chinese(say, *args, **figures):
    with speaking("zh"):
        return say(*args, **figures)


def test_figures_are_the_same_in_both_languages():
    message = Message("fragmentation", reserved=1500 * MIB, tensors=3 * MIB)
    assert str(message) == "The allocator reserved 1.46 GiB for at most 3.0 MiB of tensors."
    assert in_chinese(str, message) == "分配器预留了 1.46 GiB，而张量最多只占 3.0 MiB。"


def test_only_english_has_a_plural():
    forms = "1 sample", "{count:,} samples"
    assert [tr_plural(*forms, count) for count in (0, 1, 2000)] == ["0 samples", "1 sample", "2,000 samples"]
    assert [in_chinese(tr_plural, *forms, count) for count in (1, 2000)] == ["1 个样本", "2,000 个样本"]


def test_latin_letters_are_set_off_from_chinese_and_a_name_is_left_as_it_is():
    assert in_chinese(tr, "Add {settings}.", settings="a=1") == "再加上 a=1。"
    assert in_chinese(tr, "Add {settings}.", settings="环境变量") == "再加上环境变量。"
    assert in_chinese(tr, "Give `{path}` a maxsize.", path="缓存a") == "给 `缓存a` 设置 maxsize。"
    assert tr("{{{name}}} and {name!r}", name="{x}") == "{{x}} and '{x}'"


def test_words_inside_a_message_follow_its_language():
    sentences = [tr("Leave it out."), None, Phrase("Lower max_seq_len.")]
    assert joined(sentences, "sentences") == "Leave it out. Lower max_seq_len."
    assert in_chinese(joined, sentences, "sentences") == "去掉这个设置。调小 max_seq_len。"


def test_words_keep_no_object_alive_and_can_be_pickled():
    class WithTensorsError(Exception):
        pass

    error = WithTensorsError("full")
    is_alive = weakref.ref(error)
    words = tr("{error}, {again!r}, {all:names}", error=Phrase("{inner}", inner=error), again=error, all=[error])
    del error
    gc.collect()
    assert is_alive() is None
    assert str(pickle.loads(pickle.dumps(words)).phrase) == "full, WithTensorsError('full'), full"


def refused_run(words, **changes):
    refusal, phrase = stored_words.stored_refusal(words)
    *run, failure = (
        each for each in runs.unfinished(runs.training(), "error") if not isinstance(each, records.StageEnd)
    )
    return [*run, replace(failure, **{"refusal": refusal, "refusal_phrase": phrase} | changes)]


def refusal():
    return joined([tr("offload_optimizer_state=True frees {size:bytes}", size=MIB), tr("gradients")], "semicolons")


def test_a_refusal_is_stored_alike_in_both_languages_and_read_in_either(tmp_path):
    run = refused_run(in_chinese(refusal))
    assert msgspec.json.encode(run) == msgspec.json.encode(refused_run(refusal()))
    assert (
        finding(summary_of(tmp_path, run), "refused").message == "offload_optimizer_state=True frees 1.0 MiB; gradients"
    )
    chinese = in_chinese(summary_of, tmp_path, run)
    assert finding(chinese, "refused").message == "offload_optimizer_state=True 可释放 1.0 MiB；梯度"


def doubling(times):
    phrase = "x"
    for _ in range(times):
        phrase = {"template": "{a}{a}", "figures": {"a": phrase}}
    return phrase


@pytest.mark.parametrize(
    "phrase",
    [
        {},
        {"template": 3, "figures": []},
        {"template": "{a.__class__}", "figures": {"a": 1}},
        {"template": "{a:9999999999}", "figures": {"a": 1}},
        {"template": "{a:bytes}", "figures": {"a": "many"}},
        doubling(60),
    ],
)
def test_a_refusal_with_a_damaged_phrase_is_read_in_english(tmp_path, phrase):
    summary = in_chinese(summary_of, tmp_path, refused_run(refusal(), refusal_phrase=phrase))
    assert finding(summary, "refused").message == refusal()


NOTES = [
    records.Note(
        topic="layers", message="Layers are not measured, because the training step called none of the model's."
    ),
    records.Note(topic="lines", message="Lines are not measured in a pass that runs too many of them."),
    records.Note(topic="trace", message="Writing stopped while the run went on: ENOSPC"),
    stored_words.note_of_zeros(MIB),
]


@pytest.mark.parametrize("note", NOTES, ids=lambda note: note.topic)
def test_the_notes_of_released_traces_are_read_in_either_language(tmp_path, note):
    run = [*runs.training(), note]
    assert summary_of(tmp_path, run).notes[note.topic] == note.message
    assert not re.search("[a-z]+ [a-z]+", in_chinese(summary_of, tmp_path, run).notes[note.topic])
