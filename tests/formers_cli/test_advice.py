"""Under PaddleFormers' command, advice is lines of YAML that help when they are pasted, and a refusal is said once."""

import ast
import dataclasses
import re
from functools import partial

import pytest

from paddle_trainer.analysis.summary import summarize
from paddle_trainer.analysis.wording.english import CATALOGUE
from paddle_trainer.analysis.wording.programs import kind_of_program
from paddle_trainer.planning import PlanningError
from paddle_trainer.spelling import FORMERS_COMMAND
from paddle_trainer.units import MIB
from tests.analysis.helpers import finding
from tests.formers_cli.jobs import KEYS, needs_formers, run_command, work, write_job
from tests.report import runs
from tests.support import device, stack
from tests.support.isolation import REPOSITORY
from tests.support.ranks import run_ranks

pytestmark = needs_formers

COMMAND = kind_of_program(runs.header(software={"paddleformers": "1.2.0", FORMERS_COMMAND: "1.2.0"}))
SCRIPT = kind_of_program(runs.header(software={"paddleformers": "1.2.0"}))
WIDE = {"hidden_size": 256, "intermediate_size": 512}
MIXED_PRECISION = {"compute_type": "bf16", "fp16_opt_level": "O2", "amp_master_grad": True}
FALSE_MESSAGES = re.compile("building or loading the model|othing was traced|was skip_memory_metrics|No trace")


def yaml_lines(text):
    return re.findall(r"`(\w+: [^`]+)`", text)


def paste(folder, text):
    """Add the text's lines to the end of job.yaml, where they win over those above."""
    lines = yaml_lines(text)
    assert lines, text
    with (folder / "job.yaml").open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def summary_of_job(run, folder):
    run(work, folder)
    return summarize(folder / "out")


def remedy(summary, of_finding, wanted):
    (found,) = (each for each in finding(summary, of_finding).remedies if each.id == wanted)
    return found.text


# Every key


def advice_for_trainers():
    """The keys in the rules' source, but for those of programs with no Trainer."""
    for path in (REPOSITORY / "paddle_trainer/analysis/findings").glob("*.py"):
        if not path.name.startswith(("call_", "own_loops")):
            constants = (node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if type(node) is ast.Constant)
            yield from (node.value for node in constants if f"advice.{node.value}" in CATALOGUE)


def sentences_for_the_command():
    replaced_by_a_setting = {"group_by_length", "pad_to_longest"}
    replaced_by_a_setting |= {key for key in advice_for_trainers() if f"advice.{key}.by_setting" in CATALOGUE}
    for key in set(advice_for_trainers()) - replaced_by_a_setting:
        own = COMMAND.advice.get(key, COMMAND.kinds.get(key.partition(".")[0], key))
        if own:
            yield CATALOGUE[f"advice.{own}"]
    yield from (template for key, template in CATALOGUE.items() if key.endswith(".in_yaml") and "setting." not in key)


def keys_of_both():
    from paddleformers.cli.hparams import parser

    from paddle_trainer import TracingArguments

    def names(*classes):
        return {field.name for cls in (*classes, TracingArguments) for field in dataclasses.fields(cls)}

    return names(*parser._TRAIN_ARGS), names(stack.StockTrainingArguments)


def test_every_key_is_one_of_the_real_classes_and_no_advice_needs_code(isolated):
    of_command, of_script = isolated(keys_of_both)
    assert {key for named in SCRIPT.settings.values() for key in named.keys_for(1)} <= of_script
    assert {key for named in COMMAND.settings.values() for key in named.keys_for(1)} <= of_command
    sentences = list(sentences_for_the_command())
    assert len(sentences) > 50
    for sentence in sentences:
        words = re.sub(r"\{.*?\}", "", sentence)
        names = {*re.findall(r"\b[a-z0-9]*_[a-z0-9_]+", words), *re.findall(r"`(\w+): ", words)}
        assert names <= of_command, sentence
        assert not re.search(r"\b[a-z_]+=\S|\(\)|collator|Trainer", words.replace("-size=", "").replace(",size=", ""))


def parse(*texts):
    import yaml
    from paddleformers.cli.hparams import get_train_args

    model, *_, training = get_train_args(KEYS | yaml.safe_load("\n".join(yaml_lines(" ".join(texts)))))
    return model.lora, training.bf16, training.fp16_opt_level, training.do_eval


def test_the_values_in_the_budgets_sentences_survive_upstreams_parser(isolated):
    texts = [CATALOGUE[f"budget.{key}.in_yaml"] for key in ("lora", "half", "shard", "without_evaluation")]
    assert isolated(parse, *texts) == (True, True, "O2", False)
    assert isolated(parse, "`lora: true` `bf16: true`") == (False, False, "O1", False)


# Findings


def test_lora_as_advised_lowers_a_peak_of_state(isolated, tmp_path):
    before = summary_of_job(isolated, write_job(tmp_path, WIDE, words=(1, 2), max_steps=2))
    advice = remedy(before, "dominant_part", "fine_tuning")
    assert advice.startswith("`fine_tuning: lora` ")
    paste(tmp_path, advice)
    assert summary_of_job(isolated, tmp_path).peak.tensor_bytes < before.peak.tensor_bytes / 2


@pytest.mark.slow
def test_half_precision_as_advised_lowers_a_peak_of_frozen_weights(on_device, tmp_path):
    write_job(tmp_path, WIDE, (1, 2), device=device.NAME, fine_tuning="lora", max_steps=2)
    before = summary_of_job(on_device, tmp_path)
    paste(tmp_path, remedy(before, "dominant_part", "compute_type"))
    assert summary_of_job(on_device, tmp_path).peak.tensor_bytes < 0.75 * before.peak.tensor_bytes


@pytest.mark.slow
def test_sharding_as_advised_lowers_each_ranks_peak(start_on_device, tmp_path):
    write_job(tmp_path, WIDE, (1, 2), device=device.NAME, max_steps=2, sharding="", **MIXED_PRECISION)
    before = summary_of_job(partial(run_ranks, start_on_device), tmp_path)
    paste(tmp_path, remedy(before, "dominant_part", "sharding"))
    after = summary_of_job(partial(run_ranks, start_on_device), tmp_path)
    assert after.peak.tensor_bytes < 0.85 * before.peak.tensor_bytes


def test_each_remedy_for_activations_helps_until_only_max_seq_len_is_left(isolated, tmp_path):
    keys = {"max_seq_len": 512, "packing": True, "max_steps": 3, "loss_chunk_size": 0}
    summary = summary_of_job(isolated, write_job(tmp_path, **keys))
    followed = []
    while "max_seq_len" not in followed:
        best = finding(summary, "dominant_part").remedies[0]
        assert best.id not in followed[:-1]
        followed.append(best.id)
        paste(tmp_path, best.text)
        before, summary = summary, summary_of_job(isolated, tmp_path)
        assert summary.peak.tensor_bytes < 0.95 * before.peak.tensor_bytes, best.text
    assert "micro_batch_size" in followed


def test_recompute_that_lacks_its_other_keys_is_completed(isolated, tmp_path):
    job = write_job(tmp_path, {"num_hidden_layers": 4}, words=(10, 14), max_steps=2, recompute_granularity="full")
    before = summary_of_job(isolated, job)
    idle = finding(before, "idle_switch")
    assert idle.message.startswith("recompute_granularity did nothing")
    paste(tmp_path, idle.advice)
    after = summary_of_job(isolated, tmp_path)
    assert "idle_switch" not in [each.id for each in after.findings]
    assert after.peak.tensor_bytes < 0.8 * before.peak.tensor_bytes


def one_long_sample_in_each_batch(folder):
    rows = (folder / "train.jsonl").read_text().splitlines()
    rows[::8] = [row.replace('"content": "', '"content": "' + "memory " * 14) for row in rows[::8]]
    (folder / "train.jsonl").write_text("\n".join(rows))


@pytest.mark.parametrize(("is_packed", "wanted"), [(False, "packing"), (True, "padding_free")])
def test_padding_goes_as_advised(isolated, tmp_path, is_packed, wanted):
    keys = {"per_device_train_batch_size": 8, "random_shuffle": False, "max_seq_len": 300}
    if is_packed:  # with too few samples to fill a row
        keys = {"packing": True, "max_seq_len": 512, "per_device_train_batch_size": 1}
    write_job(tmp_path, words=(1, 2), **keys)
    one_long_sample_in_each_batch(tmp_path)
    if is_packed:
        (tmp_path / "train.jsonl").write_text("\n".join((tmp_path / "train.jsonl").read_text().splitlines()[1:3]))
    paste(tmp_path, remedy(summary_of_job(isolated, tmp_path), "padding_waste", wanted))
    assert summary_of_job(isolated, tmp_path).steps.padding_share < 0.2


def work_within(capacity, folder):
    """Return the words of the error that ended the job, if one did."""
    device.set_device_capacity(capacity)
    try:
        work(folder)
    except (MemoryError, OSError, PlanningError) as error:
        return str(error)
    return None


@pytest.mark.parametrize("stage", ["SFT", pytest.param("DPO", marks=pytest.mark.slow)])
def test_the_post_mortem_of_an_oom_is_logged_in_yaml_that_lets_the_job_finish(on_device, tmp_path, capsys, stage):
    keys = {"stage": stage, "fine_tuning": "lora", "per_device_train_batch_size": 8, "max_steps": 2}
    write_job(tmp_path, words=(12, 14), device=device.NAME, **keys)
    assert on_device(work_within, 24 * MIB, tmp_path)
    first = finding(summarize(tmp_path / "out"), "out_of_memory").remedies[0].text
    assert first in capsys.readouterr().err
    paste(tmp_path, first)
    assert on_device(work_within, 24 * MIB, tmp_path) is None


# Refusals


def test_a_budget_too_small_for_the_state_names_lines_that_make_it_fit(on_device, tmp_path):
    keys = {"memory_budget": "12MiB", "offload_optimizer_state": False, "max_steps": 2}
    refusal = on_device(work_within, 1024 * MIB, write_job(tmp_path, WIDE, (1, 2), device=device.NAME, **keys))
    summary = summarize(tmp_path / "out")
    [refused] = summary.findings
    assert (summary.status, refused.id, refused.message) == ("failed", "refused", refusal)
    assert not re.search(r"\w=\S", refusal)
    paste(tmp_path, re.search("`fine_tuning.*?`", refusal)[0])
    assert on_device(work_within, 1024 * MIB, tmp_path) is None


def test_a_budget_too_small_for_a_row_names_a_max_seq_len_that_fits(on_device, tmp_path):
    keys = {"memory_budget": "6MiB", "max_seq_len": 600, "max_steps": 2, "block_chunk_size": 0}
    write_job(tmp_path, words=(44, 48), device=device.NAME, per_device_train_batch_size=1, **keys)
    error = on_device(work_within, 1024 * MIB, tmp_path)
    [refused] = summarize(tmp_path / "out").findings
    assert refused.id == "refused" and refused.message in error
    assert "`block_chunk_size: 0` is left as you set it" in error and not re.search(r"[a-z]_[a-z]+=\w", error)
    paste(tmp_path, re.search("`max_seq_len.*?left`", refused.message)[0])
    assert on_device(work_within, 1024 * MIB, tmp_path) is None


def test_two_ranks_that_run_out_under_a_budget_tell_of_its_refusal_alone(start_on_device, tmp_path, capsys):
    write_job(tmp_path, device=device.NAME, memory_budget="100KiB", sharding="", continue_training=False)
    errors = run_ranks(start_on_device, work_within, 1024 * MIB, tmp_path)
    [refused] = summarize(tmp_path / "out").findings
    assert refused.message.startswith(errors[refused.rank]) and "before any batch" in refused.message
    assert "Advice:" not in capsys.readouterr().err


def test_a_lever_that_cannot_apply_takes_the_place_of_the_folders_last_run(isolated, tmp_path):
    assert summary_of_job(isolated, write_job(tmp_path, max_steps=1)).status == "finished"
    with pytest.raises(ValueError, match="Cannot use `recompute_layers: 9`") as raised:
        isolated(work, tmp_path, "recompute_layers=9")
    [refused] = summarize(tmp_path / "out").findings
    assert refused.message == str(raised.value)


def our_lines(finished):
    assert finished.returncode and not FALSE_MESSAGES.search(finished.stdout), finished.stdout
    return re.findall("^paddle-trainer: (.*)", finished.stdout, re.MULTILINE)


def test_the_command_ends_with_the_budgets_refusal_and_its_one_trace(tmp_path):
    cause, trace = our_lines(run_command(write_job(tmp_path, memory_budget="1MiB")))
    [refused] = summarize(tmp_path / "out").findings
    assert cause == f"rank 0 failed (its log is {tmp_path}/paddleformers_dist_log/workerlog.0): {refused.message}"
    assert "memory_budget is 1.0 MiB" in cause
    assert trace.startswith(f"the trace is in {tmp_path}/out/trace.") and not (tmp_path / "trace").exists()


@pytest.mark.slow
def test_the_command_ends_with_a_key_that_upstream_lacks(tmp_path):
    [cause] = our_lines(run_command(write_job(tmp_path, recompute=True)))
    assert re.fullmatch(r"rank 0 failed \(.*\): ValueError: Some specified arguments .*'recompute'.*", cause)
