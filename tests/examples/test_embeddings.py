"""The example of in-batch negatives, on a tiny model and as a slow test on the real one."""

import re

import pytest

from tests.examples.test_scripts import run_example
from tests.support import stack

pytestmark = stack.needs_paddlenlp


def losses(output):
    return [float(loss) for loss in re.findall(r"\bloss: ([\d.]+)", output)]


def embed_with_a_tiny_model(folder, *flags):
    from tests.support import models

    models.bert().bert.save_pretrained(str(folder))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "of", "."]))
    options = ["--output_dir", "out", "--max_steps", 2, "--per_device_train_batch_size", 16, "--dropout", 0]
    run_example("train_embeddings", "--model_name_or_path", folder, *options, *flags)


def test_micro_batches_leave_the_losses_as_they_are(isolated, tmp_path, capsys):
    found = []
    for flags in ([], ["--micro_batch_size", 4]):
        isolated(embed_with_a_tiny_model, tmp_path / "model", *flags)
        found.append("".join(capsys.readouterr()))
    assert len(losses(found[0])) == 2
    assert losses(found[1]) == pytest.approx(losses(found[0]), rel=1e-5)
    assert "BertModel runs in parts" in found[1]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_minilm_trains_on_a_batch_that_does_not_fit_whole(start_child, tmp_path):
    def run(*flags):
        options = ["--output_dir", tmp_path, "--max_steps", 2, "--per_device_train_batch_size", 32, "--dropout", 0]
        child = start_child(run_example, "train_embeddings", *options, *flags)
        child.wait(timeout=400)
        return child

    unlimited, whole, split = run(), run("--limit_mib", 600), run("--limit_mib", 600, "--micro_batch_size", 8)
    assert whole.poll() != 0 and "ResourceExhausted" in whole.stderr
    assert split.poll() == 0, split.stderr
    expected = losses(unlimited.output)
    assert len(expected) == 2 and losses(split.output) == pytest.approx(expected, rel=1e-5)
