import paddle

from paddle_trainer import get_num_params
from tests.support import models, stack
from tests.support.training import make_trainer


def counts(model):
    return get_num_params(model), get_num_params(model, only_trainable=True)


def tied_and_frozen():
    first, tied, sharing, frozen = (paddle.nn.Linear(10, 10) for _ in range(4))
    tied.weight = first.weight
    first.weight._share_buffer_to(sharing.weight)
    frozen.weight.stop_gradient = True
    return counts(paddle.nn.Sequential(first, tied, sharing, frozen, first))


def test_tied_parameters_count_once_and_frozen_ones_do_not_train(isolated):
    assert isolated(tied_and_frozen) == (2 * 100 + 4 * 10, 100 + 4 * 10)


def with_and_without_lora():
    return counts(models.llama()), counts(models.llama(lora=True))


def test_under_lora_only_the_adapters_train(isolated):
    block, adapters = 4 * 32 * 32 + 3 * 32 * 64 + 2 * 32, 2 * 2 * (32 * 4 + 4 * 32)
    total = (1 if stack.FORMERS else 2) * 128 * 32 + 2 * block + 32  # PaddleFormers ties the output layer
    assert isolated(with_and_without_lora) == ((total, total), (total + adapters, adapters))


def train_lora(output_dir):
    make_trainer(
        output_dir, models.llama(lora=True), models.causal_rows(), max_steps=1, skip_memory_metrics=True
    ).train()


@stack.needs_paddlenlp
def test_the_counts_are_logged_at_the_start_of_training(isolated, tmp_path, capsys):
    isolated(train_lora, tmp_path)
    assert (
        "LoRAModel(LlamaForCausalLM): 29,856 parameters (116.6 KiB), 1,024 trainable (4.0 KiB)"
        in capsys.readouterr().err
    )
