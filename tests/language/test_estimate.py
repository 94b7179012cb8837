"""`estimate` in Chinese."""

import contextlib
import io
import json
import re

import pytest
from rich.cells import cell_len

from paddle_trainer import cli
from paddle_trainer.language import speaking
from tests.planning.estimates import MIXTRAL, SMALL, answer, run

LLAMA = SMALL["Llama"] | {"model_type": "llama", "torch_dtype": "bfloat16"}
SHAPE = ("--batch-size", "4", "--seq-len", "96")
PROSE = ("notes", "margin", "parts", "why_by_parts")
CHINESE = re.compile(r"[\u4e00-\u9fff]")
THREE_ENGLISH_WORDS = re.compile(r"(?<![\w-])[A-Za-z]+,? [a-z]+,? [a-z]+(?![\w-])")
JOB = "model_name_or_path: .\nstage: SFT\nfine_tuning: full\nmax_seq_len: 256\nper_device_train_batch_size: 64\n"


def answer_in(language, *question):
    with speaking(language):
        return answer(*question)


def printed_in_chinese(*words):
    with speaking("zh"), contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = run(*words)
    return status, out.getvalue()


def test_json_differs_only_in_its_prose(isolated):
    question = (MIXTRAL, *SHAPE, "--lora", "4", "--cards", "2", "--sharding", "stage1", "--budget", "2GiB")
    english, chinese = (isolated(answer_in, language, *question) for language in ("en", "zh"))
    assert english["status"] == 0 and list(chinese) == list(english)
    for key in PROSE:
        in_english, in_chinese = english.pop(key), chinese.pop(key)
        if isinstance(in_english, str):
            in_english, in_chinese = [in_english], [in_chinese]
        assert len(in_chinese) == len(in_english) > 0
        assert all(map(CHINESE.search, in_chinese)) and not any(map(CHINESE.search, in_english))
    assert chinese == english


def test_a_job_that_does_not_fit_is_told_in_chinese_and_its_table_lines_up(isolated, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / "job.yaml").write_text(JOB.replace(".", tmp_path.as_posix()), encoding="utf-8")
    status, text = isolated(printed_in_chinese, tmp_path / "job.yaml", "--by-parts", "--budget", "1200MiB")
    assert status == 1 and "放不下" in text
    assert re.search(r"^per_device_train_batch_size: \d+$", text, re.MULTILINE)
    assert not THREE_ENGLISH_WORDS.findall(text)
    up_to_the_size = re.findall(r"^ *\S+  +[\d.,]+ (?:[KMG]i)?B", text, re.MULTILINE)
    assert len(up_to_the_size) == 10 and all(map(CHINESE.search, up_to_the_size))
    assert len(set(map(cell_len, up_to_the_size))) == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", json.dumps(LLAMA | {"hidden_size": "32"}), '"hidden_size" 必须是不小于 1 的整数'),
        ("config.json", json.dumps(LLAMA | {"n_embd": 64}), "隐藏层维度有多个互相矛盾的取值"),
        ("job.yaml", JOB + "lora_rnak: 8\n", "没有 'lora_rnak' 这个配置项。是不是想写 lora_rank"),
        ("job.yaml", "model_name_or_path: nowhere\n", "找不到文件或目录 'nowhere'"),
    ],
)
def test_a_file_is_refused_in_chinese(tmp_path, capsys, name, content, cause):
    (tmp_path / name).write_text(content)
    with speaking("zh"):
        assert cli.main(["estimate", str(tmp_path / name), *SHAPE]) == 2
    error = capsys.readouterr().err.replace(repr(str(tmp_path / name)), "")
    assert "无法使用" in error and cause in error
    assert not THREE_ENGLISH_WORDS.findall(error)
