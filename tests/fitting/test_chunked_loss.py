"""`chunked_loss` against the whole logits, on upstream's models and on criteria of the user's."""

import contextlib
import copy
import gc

import numpy as np
import paddle
import paddle.nn.functional as F  # noqa: N812
import pytest
from paddle.distributed.fleet.utils import recompute

from paddle_trainer.compat.device import current_device
from paddle_trainer.levers.chunked_loss.head import Head, UnchunkableError, chunked_loss, find_head
from paddle_trainer.levers.chunked_loss.token_losses import _ChunkedCrossEntropy
from tests.fitting import cases
from tests.support import models, stack

WORDS, WIDTH, ROWS, LENGTH = 101, 16, 3, 11
IGNORED = models.IGNORED


def loss_and_gradients(model, compute):
    for parameter in model.parameters():
        parameter.clear_gradient(False)
    paddle.seed(1)
    loss = compute()
    loss.backward()
    return float(loss), {name: each.grad.numpy() for name, each in model.named_parameters() if each.grad is not None}


def compare(model, compute, sizes=(4, 4, 1000)):
    """The largest error of the loss and of any gradient. The second pass knows how the criterion weighs tokens."""
    true_loss, truth = loss_and_gradients(model, compute)
    floor = 1e-3 * max(np.abs(each).max() for each in truth.values())  # some gradients are 0 but for rounding
    errors = []
    for size in sizes:
        with chunked_loss(model, size):
            loss, found = loss_and_gradients(model, compute)
        assert found.keys() == truth.keys()
        errors.append(abs(loss - true_loss) / (abs(true_loss) or 1))
        for name, true in truth.items():
            errors.append(np.abs(found[name] - true).max() / (max(np.abs(true).max(), floor) or 1))
    return np.max(errors)


def batch(length=LENGTH, words=WORDS):
    random = np.random.default_rng(0)
    tokens, labels = random.integers(3, words, (2, ROWS, length))
    labels[random.random(labels.shape) < 0.3] = IGNORED
    return paddle.to_tensor(tokens), paddle.to_tensor(labels)


# Upstream's models: a class, and its configuration's own names for a small size.

BERT = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
GLM = BERT | {"padded_vocab_size": WORDS, "ffn_hidden_size": 24, "kv_channels": 8}
T5 = {"d_model": WIDTH, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
UPSTREAM = {
    "tied": ("Qwen2ForCausalLM", BERT | {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "untied": ("LlamaForCausalLM", BERT),
    "as wide inside as the vocabulary": ("LlamaForCausalLM", BERT | {"intermediate_size": WORDS}),
    "with dropout": ("GPTForCausalLM", BERT | {"ignore_index": IGNORED}),
    "masked, with a bias": ("BertForMaskedLM", BERT),
    "adds its bias by a function": ("ElectraForMaskedLM", BERT | {"embedding_size": WIDTH}),
    "shifts its logits": ("RobertaForCausalLM", BERT),
    "time-major": ("ChatGLMv2ForCausalLM", GLM),
    "no layer for its head": ("T5ForConditionalGeneration", T5),
    "sequence to sequence, untied": ("T5ForConditionalGeneration", T5 | {"tie_word_embeddings": False}),
    "sequence to sequence, with a bias": ("BartForConditionalGeneration", BART),
}


def on_upstream(name):
    kind, config = UPSTREAM[name]
    kind = getattr(stack.upstream("transformers"), kind)
    paddle.seed(0)
    model = kind(kind.config_class(vocab_size=WORDS, max_position_embeddings=32, use_cache=False, **config))
    tokens, labels = batch()
    decoder = {"decoder_input_ids": tokens} if "Conditional" in kind.__name__ else {}

    def outputs():
        return model(input_ids=tokens, labels=labels, return_dict=True, **decoder)

    with chunked_loss(model, 4):
        logits = repr(outputs().logits)
    return compare(model, lambda: outputs().loss), logits, find_head(model)


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("name", UPSTREAM)
def test_upstreams_models_get_their_own_loss_and_gradients(isolated, name):
    error, logits, head = isolated(on_upstream, name)
    assert error < 1e-5
    assert logits.startswith("LazyLogits")
    assert head == Head(WORDS, UPSTREAM[name][1].get("d_model", WIDTH), trains=True)


def on_paddleformers(config):
    model, (tokens, labels) = models.llama(vocab_size=WORDS, **config), batch()
    return compare(model, lambda: model(input_ids=tokens[:1], labels=labels[:1], return_dict=True).loss)


@pytest.mark.skipif(not stack.FORMERS, reason="these are PaddleFormers' switches")
@pytest.mark.parametrize(
    "config",
    [{"use_filtered_label_loss": True}, {"loss_subbatch_sequence_length": 4}, {"use_fused_head_and_loss_fn": True}],
    ids=str,
)
def test_each_way_through_paddleformers_criterion(isolated, config):
    assert isolated(on_paddleformers, config) < 1e-5


def with_lora(targets):
    peft = stack.upstream("peft")
    model = Own() if targets == ["head"] else models.llama(vocab_size=WORDS)
    if targets == ["head"]:
        model.head = peft.lora.LoRALinear(WIDTH, WORDS, r=4, lora_alpha=8, lora_dropout=0.1)
    else:
        model = peft.LoRAModel(model, peft.LoRAConfig(target_modules=targets, r=4, lora_alpha=8))
        model.mark_only_lora_as_trainable()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # it starts at zero, which would hide A's gradient
            parameter.set_value(paddle.randn(parameter.shape))
    tokens, labels = batch()

    def loss():
        outputs = model(input_ids=tokens)
        return F.cross_entropy(outputs if isinstance(outputs, paddle.Tensor) else outputs[0], labels)

    return compare(model, loss)


@pytest.mark.parametrize("targets", [[".*q_proj.*", ".*v_proj.*"], ["head"]], ids=["in the blocks", "on the head"])
def test_lora(isolated, targets):
    assert isolated(with_lora, targets) < 1e-5


class Own(paddle.nn.Layer):
    """It has no configuration. Its logits are far apart, as a trained model's are."""

    def __init__(self, words=WORDS, width=WIDTH, tied=False):
        super().__init__()
        paddle.seed(0)
        self.embedding = paddle.nn.Embedding(words, width, weight_attr=paddle.nn.initializer.Normal())
        self.mix = paddle.nn.Linear(width, width)
        if not tied:
            self.head = paddle.nn.Linear(width, words, paddle.nn.initializer.Normal(), paddle.nn.initializer.Normal())

    def forward(self, input_ids):
        hidden = self.mix(self.embedding(input_ids))
        if hasattr(self, "head"):
            return self.head(hidden)
        return paddle.matmul(hidden, self.embedding.weight, transpose_y=True)


def each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


def log_probabilities(logits, labels):
    picked = paddle.take_along_axis(F.log_softmax(logits, -1), labels.clip(0).unsqueeze(-1), -1)
    return -F.log_sigmoid(0.1 * (picked[0].sum() - picked[1].sum()))


CRITERIA = {
    "mean": F.cross_entropy,
    "sum": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum"),
    "weighted words": lambda logits, labels: F.cross_entropy(logits, labels, paddle.arange(1.0, WORDS + 1)),
    "focal": lambda logits, labels: ((1 - (-(loss := each(logits, labels))).exp()) ** 2 * loss).mean(),
    "all but the hardest": lambda logits, labels: each(logits, labels).flatten().sort()[:-3].mean(),
    "only the hardest": lambda logits, labels: each(logits, labels).flatten().topk(3)[0].mean(),
    "log-probabilities": log_probabilities,
    "temperature": lambda logits, labels: F.cross_entropy(2 * logits / 7.0, labels),
    "shifted": lambda logits, labels: F.cross_entropy(logits[..., :-1, :].flatten(0, 1), labels[:, 1:].flatten()),
    "masked": lambda logits, labels: F.cross_entropy(logits[labels > 50], labels[labels > 50]),
    "last token": lambda logits, labels: F.cross_entropy(logits[:, -1], labels[:, -1].clip(0)),
    "moved": lambda logits, labels: F.cross_entropy(paddle.transpose(logits, [1, 0, 2]), labels.t()),
    "flat": lambda logits, labels: F.cross_entropy(paddle.reshape(logits, [ROWS * LENGTH, -1]), labels.flatten()),
    "one row": lambda logits, labels: F.cross_entropy(logits[0].unsqueeze(0), labels[:1]),
    "gathered": lambda logits, labels: F.cross_entropy(paddle.gather(logits, paddle.to_tensor([2, 2]), 0), labels[:2]),
    "sliced": lambda logits, labels: F.cross_entropy(logits.slice([1], [2], [5]), labels[:, 2:5]),
    "in pieces": lambda logits, labels: sum(
        each(logits[:, at : at + 2], labels[:, at : at + 2]).sum() for at in range(9)
    ),
    "used twice": lambda logits, labels: F.cross_entropy(logits, labels) + each(logits[:1], labels[1:2]).max(),
    "one word ignored": lambda logits, labels: F.cross_entropy(logits, labels.clip(0), ignore_index=0),
    "all ignored": lambda logits, labels: each(logits, labels * 0 + IGNORED).sum(),
    "weighs nothing": lambda logits, labels: 0 * F.cross_entropy(logits, labels),
    "recomputed": lambda logits, labels: recompute(F.cross_entropy, logits, labels, use_reentrant=True),
    "asks the type": lambda logits, labels: F.cross_entropy(logits, labels) * (1 + isinstance(logits, paddle.Tensor)),
    "added to itself": lambda logits, labels: F.cross_entropy(paddle.add(logits, logits), labels),
}
if not stack.OLD_PADDLE:
    CRITERIA["a prior first"] = lambda logits, labels: F.cross_entropy(paddle.linspace(0, 3, WORDS) + logits, labels)
    CRITERIA["picked"] = lambda logits, labels: F.log_softmax(logits).gather(-1, labels.clip(0)[..., None]).mean()
    CRITERIA["as in PyTorch"] = lambda logits, labels: F.cross_entropy(
        logits.float().transpose(0, 1).contiguous().view(-1, WORDS), labels.t().flatten()
    )


def with_each_criterion(tied):
    tokens, labels = batch()
    return {
        name: compare(model := Own(tied=tied), lambda: criterion(model(tokens), labels))  # noqa: B023
        for name, criterion in CRITERIA.items()
    }


@pytest.mark.parametrize("tied", [False, True])
def test_any_function_of_the_tokens_losses_is_exact(isolated, tied):
    errors = isolated(with_each_criterion, tied)
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


@contextlib.contextmanager
def frozen_head(model):
    model.head.weight.stop_gradient = True
    yield
    model.head.weight.stop_gradient = False


def without_gradients(model):
    return paddle.no_grad()


def with_a_reference(holding):
    """Upstream's DPO makes its reference's logits under `no_grad`, and takes their loss outside."""
    model, (tokens, labels) = Own(), batch()

    def loss():
        with holding(model):
            reference = model(tokens.flip(1))
        return (each(model(tokens), labels) - each(reference, labels)).square().mean()

    return compare(model, loss)


@pytest.mark.parametrize("holding", [without_gradients, frozen_head])
def test_what_had_no_gradient_when_the_logits_were_made_gets_none(isolated, holding):
    assert isolated(with_a_reference, holding) < 1e-5


def with_sure_tokens():
    """Llama's criterion leaves out the tokens whose loss rounds to 0."""
    model, (tokens, labels) = models.llama(vocab_size=WORDS, tie_word_embeddings=False), batch()
    model.lm_head.weight.set_value(paddle.randn(model.lm_head.weight.shape) * 3)
    logits = model(input_ids=tokens, return_dict=True).logits * 1
    top = logits.topk(2)[0]
    labels = paddle.where(top[..., 0] - top[..., 1] > 3, logits.argmax(-1), logits.topk(2)[1][..., 1])
    model.lm_head.weight.set_value(model.lm_head.weight * 2)
    zeros = int((each(model(input_ids=tokens, return_dict=True).logits, labels) == 0).sum())
    return zeros, compare(model, lambda: model(input_ids=tokens, labels=labels, return_dict=True).loss)


def test_tokens_that_the_model_is_sure_of_count_as_they_do_in_its_criterion(isolated):
    zeros, error = isolated(with_sure_tokens)
    assert 0 < zeros < ROWS * LENGTH / 3
    assert error < 1e-5


def work(frozen, criterion):
    """The second pass's multiplications, in those of one product of all tokens with the head."""
    model, (tokens, labels) = Own(), batch(length=200)
    model.head.weight.stop_gradient = model.head.bias.stop_gradient = frozen
    done = []

    def count(operator, cost):
        def counted(*args, **kwargs):
            result = operator(*args, **kwargs)
            done.append(cost(result, *args, **kwargs))
            return result

        return counted

    paddle.matmul = count(paddle.matmul, lambda out, x, y, transpose_x=False, **_: out.size * x.shape[not transpose_x])
    paddle.Tensor.addmm_ = count(paddle.Tensor.addmm_, lambda out, _, x, y: out.size * x.shape[1])
    for _ in range(2):
        done.clear()
        with chunked_loss(model, 64):
            CRITERIA[criterion](model(tokens), labels).backward()
    return sum(map(int, done)) / (int((labels != IGNORED).sum()) * WIDTH * WORDS)


@pytest.mark.parametrize(
    ("frozen", "criterion", "products"), [(False, "mean", 3), (True, "focal", 2), (False, "focal", 4)]
)
def test_only_counted_tokens_are_multiplied_and_no_more_often_than_needed(isolated, frozen, criterion, products):
    assert products <= isolated(work, frozen, criterion) <= products * (WIDTH + 1) / WIDTH  # 1 for the bias


def rise(size, criterion, length, tied):
    """In the logits of 16 tokens."""
    from paddle.base import core

    words = 20_000
    model, (tokens, labels) = Own(words, width=2, tied=tied), batch(length, words)
    for _ in range(2):
        core.host_memory_stat_reset_peak_value("Allocated", 0)
        before = core.host_memory_stat_current_value("Allocated", 0)
        with chunked_loss(model, size) if size else contextlib.nullcontext():
            CRITERIA[criterion](model(tokens), labels).backward()
    return (core.host_memory_stat_peak_value("Allocated", 0) - before) / (16 * words * 4)


@stack.needs_peak_reset
@pytest.mark.parametrize(("criterion", "tied"), [("mean", False), ("mean", True), ("focal", False)])
def test_memory_follows_the_chunk_and_not_the_length(isolated, criterion, tied):
    assert isolated(rise, None, criterion, 32, tied) > 2 * ROWS * 32 / 16
    assert 1 < isolated(rise, 16, criterion, 32, tied) < isolated(rise, 16, criterion, 64, tied) < 1.3
    assert 2 < isolated(rise, 32, criterion, 32, tied) < 2.4


def kept_by_nine_losses():
    """In heads."""
    model, (tokens, labels), count = Own(words=2000), batch(words=2000), current_device().allocated().current
    before = count()
    with chunked_loss(model, 4):
        loss = CRITERIA["in pieces"](model(tokens), labels)
        return (count() - before) / (2000 * WIDTH * 4), float(loss)


def test_many_losses_keep_only_one_gradient_of_the_head(isolated):
    assert 1 < isolated(kept_by_nine_losses)[0] < 1.5


class Doubled(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, *tensors):
        return tuple(2 * tensor for tensor in tensors)


def changing_the_head(model, logits, labels):
    with paddle.no_grad():
        model.head.weight.scale_(2.0)
    return F.cross_entropy(logits, labels)


def swapping_the_head(model, logits, labels):
    """As for a moving average of the weights."""
    model.head.weight.set_value(model.head.weight.numpy() * 2)
    return F.cross_entropy(logits, labels)


# Each with the words that its refusal must have.
REFUSED = {
    "`argmax`": lambda _, logits, labels: logits.argmax(-1),
    "`numpy`": lambda _, logits, labels: logits.detach().numpy(),
    "`__array__`": lambda _, logits, labels: np.asarray(logits),
    "`__pow__`": lambda _, logits, labels: logits**2,
    "`__setitem__`": lambda _, logits, labels: logits.__setitem__(0, 1),
    "`__deepcopy__`": lambda _, logits, labels: copy.deepcopy(logits),
    "an operator": lambda _, logits, labels: paddle.tanh(logits / 30),
    "`concat`": lambda _, logits, labels: paddle.concat([logits, logits]),
    "`stack`": lambda _, logits, labels: paddle.stack([logits, logits]),
    "an operator that takes": lambda _, logits, labels: paddle.maximum(paddle.ones([1]), logits),
    "an operator that takes their": lambda _, logits, labels: F.softmax(logits),
    "smoothed labels": lambda _, logits, labels: F.cross_entropy(logits, labels.clip(0), label_smoothing=0.1),
    "a choice of words": lambda _, logits, labels: logits[..., :WIDTH],
    "choice of words": lambda _, logits, labels: logits[labels > 0, 1:],
    "for a choice of words": lambda _, logits, labels: logits.gather(labels[0].clip(0), 2),
    "them for a choice of words": lambda _, logits, labels: paddle.slice(logits, [-1], [0], [WIDTH]),
    "a reshape": lambda _, logits, labels: logits.reshape([ROWS, WORDS, LENGTH]),
    "a reshape of their": lambda _, logits, labels: paddle.unsqueeze(logits, -1),
    "a transpose": lambda _, logits, labels: logits.transpose([0, 2, 1]),
    "another axis": lambda _, logits, labels: F.log_softmax(logits, 1),
    "a multiplication": lambda _, logits, labels: F.log_softmax(logits) * 2,
    "an addition": lambda _, logits, labels: logits + paddle.ones(logits.shape),
    "integers": lambda _, logits, labels: logits.astype("int64"),
    "`take_along_axis`": lambda _, logits, labels: paddle.take_along_axis(logits, labels.unsqueeze(-1), -1),
    "changed in place": changing_the_head,
    "were changed in place": swapping_the_head,
    "`stop_gradient`": lambda _, logits, labels: setattr(logits, "stop_gradient", True),
    "a PyLayer": lambda model, logits, labels: Doubled.apply(logits, model.mix.bias + 0)[0],
    "retain_graph": lambda _, logits, labels: F.cross_entropy(logits, labels).backward(retain_graph=True),
}
# Paddle 2 cannot swap two axes, and stops `paddle.grad` in words of its own.
REFUSED |= (
    {}
    if stack.OLD_PADDLE
    else {
        "transpose of their last": lambda _, logits, labels: logits[0].transpose(0, 1),
        "a part of it": lambda model, logits, labels: paddle.grad(each(logits, labels).sum(), model.mix.weight),
        "its graph": lambda model, logits, labels: paddle.grad(
            each(logits, labels).sum(), model.parameters(), create_graph=True
        ),
    }
)


def refusals():
    tokens, labels = batch()
    said = {}
    for words, use in REFUSED.items():
        model = Own()
        with paddle.set_grad_enabled(True):
            try:
                with chunked_loss(model, 4):
                    said[words] = repr(use(model, model(tokens), labels))
            except Exception as error:
                said[words] = f"{type(error).__name__}: {error}"
    return said


def test_every_other_use_of_the_logits_is_refused_with_its_reason(isolated):
    said = isolated(refusals)
    is_right = lambda words: said[words].startswith(UnchunkableError.__name__) and words in said[words]  # noqa: E731
    assert not "\n".join(f"{words}: {said[words]}" for words in REFUSED if not is_right(words))
    assert f"{__file__}:" in said["`argmax`"] and f"{__file__}:" in said["an operator"]


def failing():
    model, (tokens, labels) = Own(), batch()
    patched = lambda: [paddle.matmul, paddle._C_ops.linear, vars(paddle.autograd.PyLayer).get("apply")]  # noqa: E731
    before = patched()
    with pytest.raises(ValueError, match=f"label {WORDS} is not among"), chunked_loss(model, 4):
        F.cross_entropy(model(tokens), labels * 0 + WORDS)
    with pytest.raises(ValueError, match="InvalidArgument") as raised, chunked_loss(model, 4):
        paddle.add(paddle.ones([2]), paddle.ones([len(model(tokens))]))
    return type(raised.value), patched() == before


def test_other_errors_stay_what_they_are_and_leave_paddle_as_it_was(isolated):
    assert isolated(failing) == (ValueError, True)


def bytes_after_each_failure(method):
    def fail(*_):
        raise MemoryError

    model, (tokens, labels), found = Own(), batch(), []
    setattr(_ChunkedCrossEntropy, method, fail)
    for _ in range(4):
        with pytest.raises((MemoryError, OSError)), chunked_loss(model, 4):
            CRITERIA["focal"](model(tokens), labels).backward()
        paddle.set_grad_enabled(True)
        gc.collect()
        found.append(current_device().allocated().current())
    return found


@pytest.mark.parametrize("method", ["_chunk", "_add_slab"], ids=["forward", "backward"])
def test_running_out_of_memory_inside_it_leaves_nothing_behind(isolated, method):
    assert (
        max(np.diff(isolated(bytes_after_each_failure, method))) <= 4 * ROWS * LENGTH
    )  # Paddle keeps the tokens' weights


def without_a_head():
    said, model = cases.messages(), models.Mlp()
    for _ in range(2):
        with chunked_loss(model, 4):
            model(paddle.ones([2, 16]))
    return said, find_head(model)


def test_a_setting_that_did_nothing_is_noticed_once(isolated):
    said, head = isolated(without_a_head)
    assert len(said) == 1 and "did nothing" in said[0]
    assert head is None
