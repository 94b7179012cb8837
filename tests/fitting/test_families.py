"""Decides `families.INDEPENDENT`: a listed family gives the same outputs and gradient in parts as it does whole."""

import functools
import inspect
import re
import sys
import zlib  # noqa: F401  Paddle 2.6 crashes unless zlib is loaded before it.
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import paddle
import pytest

from paddle_trainer.levers.known_code.families import INDEPENDENT, mixing_among
from tests.support import stack

TOLERANCE = 1e-5  # as docs/fitting.md claims
CLEARLY_DIFFERENT = 1e-3
# No other axis has five entries, so the axis of samples can be told from an output's shape.
ROWS, LENGTH, VOCABULARY = 5, 12, 64
PARTS = (slice(0, 1), slice(1, ROWS))
PAD, END = 0, 2
# The first part has no padding, and the second has some on either side.
TOKENS_AT = ((0, 12), (0, 9), (0, 4), (3, 12), (0, 7))

HEADS = re.compile(
    r"(Model|For(CausalLM|MaskedLM|(Sequence|Token)Classification|QuestionAnswering|ConditionalGeneration))"
    r"(Deprecated)?$|^UIEM?$"
)
# Each value goes to whichever of its names a configuration takes.
SIZES = {
    "vocab_size padded_vocab_size": VOCABULARY,
    "hidden_size d_model n_embd embedding_size input_embedding_size pooler_hidden_size": 16,
    "intermediate_size d_ff ffn_hidden_size encoder_ffn_dim decoder_ffn_dim n_inner moe_intermediate_size": 24,
    "num_hidden_layers num_layers n_layer num_encoder_layers num_decoder_layers encoder_layers decoder_layers": 2,
    "num_attention_heads num_heads n_head encoder_attention_heads decoder_attention_heads num_key_value_heads": 2,
    "head_dim d_kv kv_channels": 8,
    "max_position_embeddings n_positions seq_length max_sequence_length": 32,
}
COMMON = {"num_labels": 2, "pad_token_id": PAD, "eos_token_id": END, "use_cache": False}
RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
OVERRIDES = {
    "codegen": {"n_embd": 32, "n_head": 4, "rotary_dim": 4},
    "deberta": RELATIVE | {"pooler_hidden_size": 16, "pooler_dropout": 0.0, "pooler_hidden_act": "gelu"},
    "deberta_v2": RELATIVE | {"position_buckets": 8},
    "gptj": {"rotary_dim": 4},
    "nezha": {"use_relative_position": True},
    "opt": {"word_embed_proj_dim": 16},
    "qwen": {"seq_length": 32},
}
LEFT_OUT = {
    # Upstream cannot build or run these at all.
    "DebertaForMaskedLM",
    "DebertaV2ForMaskedLM",
    "Gemma3TextForSequenceClassification",
    # These end in a CRF, which is not listed.
    "ErnieCtmWordtagModel",
    "SkepCrfForTokenClassification",
}


class Verdict(NamedTuple):
    """How far the parts are from the whole, relatively, and what `mixing_among` says."""

    outputs: float
    gradient: float
    refusal: str | None

    @property
    def agrees(self):
        return self.outputs < TOLERANCE and self.gradient < TOLERANCE

    @property
    def differs(self):
        return max(self.outputs, self.gradient) >= 10 * TOLERANCE


def tensors_in(output):
    if isinstance(output, paddle.Tensor):
        return [output] if output.is_floating_point() else []
    members = output.values() if isinstance(output, dict) else output if isinstance(output, list | tuple) else ()
    return [tensor for member in members for tensor in tensors_in(member)]


def run(model, batch, rows):
    return tensors_in(model(**{name: paddle.to_tensor(values[rows]) for name, values in batch.items()}))


def rows_of(whole, rows):
    return whole[(slice(None),) * whole.shape.index(ROWS) + (rows,)]


def backward(outputs, cotangents, rows):
    """An output without rows is a loss. It is taken for a mean, so a part has its share of it."""
    share = (rows.stop - rows.start) / ROWS
    weights = [rows_of(each, rows) if ROWS in each.shape else each * share for each in cotangents]
    terms = [output * paddle.to_tensor(weight, output.dtype) for output, weight in zip(outputs, weights, strict=True)]
    sum(term.sum() for term in terms).backward()


def take_gradient(model):
    gradient = [parameter.grad.numpy().ravel() for parameter in model.parameters() if parameter.grad is not None]
    model.clear_gradients()
    return np.concatenate(gradient)


def distance(found, expected):
    assert np.isfinite(expected).all()
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))


def refusal_of(model):
    return mixing_among(model.sublayers(include_self=True), training=model.training)


def compare(make, batch, training=True):
    """Runs the batch whole and in parts, and sends the same cotangent back through both."""
    random, everything = np.random.default_rng(0), slice(0, ROWS)
    model = ready(make, training)
    whole = run(model, batch, everything)
    cotangents = [random.standard_normal(output.shape) for output in whole]
    backward(whole, cotangents, everything)
    expected, distances = take_gradient(model), []
    assert expected.any()
    model = ready(make, training)  # The parts must not inherit any state that the whole batch has left.
    for rows in PARTS:
        part = run(model, batch, rows)
        backward(part, cotangents, rows)
        pairs = zip(part, whole, strict=True)
        distances += [distance(a.numpy(), rows_of(b.numpy(), rows)) for a, b in pairs if ROWS in b.shape]
    return Verdict(float(np.max(distances)), distance(take_gradient(model), expected), refusal_of(model))


def ready(make, training):
    """Always the same model, without dropout, and with no weight left at zero to hide what lies behind it."""
    paddle.seed(0)
    model, random = make(), np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.set_value(parameter.numpy() + random.normal(0, 0.1, parameter.shape).astype("float32"))
    for layer in model.sublayers():
        if isinstance(layer, paddle.nn.Dropout):
            layer.p = 0.0
    (model.train if training else model.eval)()
    return model


def build(kind, **overrides):
    taken = inspect.signature(kind.config_class).parameters
    sizes = {name: size for names, size in SIZES.items() for name in names.split() if name in taken}
    no_dropout = {name: 0.0 for name in taken if re.search("dropout|pdrop", name)}
    on_cpu = {"fuse_rms_norm": False} if stack.FORMERS else {}
    return kind(kind.config_class(**sizes | no_dropout | COMMON | on_cpu | overrides))


def tokens():
    ids = np.full((ROWS, LENGTH), PAD)
    random = np.random.default_rng(0)
    for row, (start, stop) in zip(ids, TOKENS_AT, strict=True):
        row[start:stop] = [*random.integers(END + 1, VOCABULARY, stop - start - 1), END]
    return ids


def masked():
    return {"input_ids": tokens(), "attention_mask": (tokens() != PAD).astype("int64")}


def labelled():
    """Every row has as many labels, so the loss is a mean over rows too."""
    return masked() | {"labels": tokens() + (tokens() == PAD)}


def batches_for(family, kind):
    """With a mask, and without one, which many families then infer from the padding."""
    taken = inspect.signature(kind.forward).parameters
    plain = {name: tokens() for name in ("input_ids", "decoder_input_ids") if name in taken}
    mask = masked()["attention_mask"]
    if family == "chatglm":  # It needs its mask in full, and two positions for each token.
        positions = np.stack([mask.cumsum(axis=1), 1 - mask], axis=1)
        square = mask[:, None, None].repeat(LENGTH, axis=2)
        return {"masked": plain | {"attention_mask": square, "position_ids": positions}}
    if family.startswith("deberta"):  # From a flat mask with padding it computes NaN.
        mask = mask[:, None, None]
    return {"unmasked": plain} | ({"masked": plain | {"attention_mask": mask}} if "attention_mask" in taken else {})


def modeling(family):
    # PaddleFormers' Qwen modules import this for their PaddleFleet models, and it fails without that package.
    sys.modules.setdefault("paddleformers.transformers.gpt_provider", SimpleNamespace(GPTModelProvider=object))
    return pytest.importorskip(f"{stack.UPSTREAM}.transformers.{family}.modeling", exc_type=ModuleNotFoundError)


def heads_of(family):
    module = modeling(family)
    return [
        kind
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == module.__name__ and name == kind.__name__ and HEADS.search(name)
        if getattr(kind, "config_class", None) and "pretrained" not in name.lower() and name not in LEFT_OUT
        if not getattr(kind, "is_fleet", False)  # These build a model of another package, which is refused.
    ]


def judge_family(family):
    verdicts = {}
    for kind in heads_of(family):
        print(kind.__name__)  # Names the head if upstream raises.
        make = functools.partial(build, kind, **OVERRIDES.get(family, {}))
        for name, batch in batches_for(family, kind).items():
            verdicts[kind.__name__, name] = compare(make, batch)
    return verdicts


@pytest.mark.parametrize("family", INDEPENDENT[stack.UPSTREAM])
def test_a_listed_family_is_the_same_in_parts_and_is_let_through(isolated, family):
    verdicts = isolated(judge_family, family)
    assert verdicts
    assert {case: verdict for case, verdict in verdicts.items() if verdict.refusal or not verdict.agrees} == {}


def llama(**overrides):
    return build(modeling("llama").LlamaForCausalLM, **overrides)


def judge_llama(batch, **overrides):
    return compare(lambda: llama(**overrides), batch)


def test_a_loss_that_is_a_mean_over_rows_is_the_same_in_parts(isolated):
    verdict = isolated(judge_llama, labelled())
    assert verdict.agrees and verdict.refusal is None


def adapted_llama(name, settings):
    peft = stack.upstream("peft")
    if not hasattr(peft, f"{name}Config"):
        pytest.skip(f"this stack has no {name}")
    if name == "Prefix":
        config = peft.PrefixConfig(num_prefix_tokens=3, num_attention_heads=2, num_hidden_layers=2, hidden_size=16)
        reorder = stack.upstream("peft.prefix").llama_postprocess_past_key_value
        return peft.PrefixModelForCausalLM(llama(), config, reorder)
    base = llama()
    if name == "LoKr":  # It reads the configuration again, and would download one that is not on disk.
        base.config.save_pretrained("base")
        settings = settings | {"base_model_name_or_path": "base"}
    config = getattr(peft, f"{name}Config")(target_modules=[".*o_proj.*"], **settings)
    model = getattr(peft, f"{name}Model")(base, config)
    getattr(model, f"mark_only_{name.lower()}_as_trainable")()
    return model


def judge_adapter(name, settings):
    return compare(lambda: adapted_llama(name, settings), masked())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LoRA", {"r": 4}),
        ("LoKr", {"lokr_dim": 2}),
        ("VeRA", {"r": 4}),
        ("Prefix", {}),
    ],
)
def test_an_adapter_is_the_same_in_parts_and_is_let_through(isolated, name, settings):
    verdict = isolated(judge_adapter, name, settings)
    assert verdict.agrees and verdict.refusal is None


class Router(paddle.nn.Layer):
    """A gate under upstream's balancing loss. PaddleNLP's whole mixtures of experts do not run on Paddle 3.3."""

    def __init__(self, balancing_loss):
        super().__init__()
        self.gate, self.balancing_loss = paddle.nn.Embedding(VOCABULARY, 4), balancing_loss

    def forward(self, input_ids):
        logits = self.gate(input_ids)
        return logits, 100 * self.balancing_loss((logits.flatten(0, 1),), 4, 2)


def judge_experts():
    family, name = ("qwen2_moe", "Qwen2MoeModel") if stack.FORMERS else ("mixtral", "MixtralModel")
    module = modeling(family)
    model = build(getattr(module, name), num_experts=4, num_local_experts=4, shared_expert_intermediate_size=24)
    verdict = compare(lambda: Router(module.load_balancing_loss_func), {"input_ids": tokens()})
    return verdict._replace(refusal=refusal_of(model))


def test_a_balancing_loss_changes_only_the_gradient_and_experts_are_refused(isolated):
    verdict = isolated(judge_experts)
    assert verdict.outputs < TOLERANCE and verdict.gradient > CLEARLY_DIFFERENT
    assert verdict.refusal


def judge_fnet():
    return compare(lambda: build(modeling("fnet").FNetModel), {"input_ids": tokens()})


@stack.needs_paddlenlp
def test_a_family_that_mixes_with_no_layer_to_show_it_differs_and_is_refused(isolated):
    """Upstream's FNet takes its Fourier transform over the samples too."""
    verdict = isolated(judge_fnet)
    assert verdict.outputs > CLEARLY_DIFFERENT and verdict.refusal


def judge_rope(rope_type, **settings):
    """Only the first row stays within the positions that the model was made for."""
    positions = np.arange(LENGTH) + 40 * np.arange(ROWS)[:, None]
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0} | settings
    return judge_llama(masked() | {"position_ids": positions}, rope_parameters=rope)


@pytest.mark.skipif(not stack.FORMERS, reason="PaddleNLP scales by the length, which the parts share")
def test_rotary_frequencies_that_follow_the_highest_position_are_refused(isolated):
    linear, dynamic = isolated(judge_rope, "linear"), isolated(judge_rope, "dynamic")
    long = isolated(judge_rope, "longrope", short_factor=[1.0] * 4, long_factor=[8.0] * 4)
    assert linear.agrees and linear.refusal is None
    assert dynamic.differs and dynamic.refusal
    assert long.differs and long.refusal


def refusals_in_listed_families():
    if stack.FORMERS:
        criterion = stack.upstream("nn.criterion.interface").CriterionLayer
        layers = [criterion(llama().config, loss_type=name) for name in ("dpo", "kto")]
        embedder = build(modeling("qwen2").Qwen2SentenceEmbedding, embedding_negatives_cross_device=False)
        return [refusal_of(layer) for layer in (*layers, embedder)]
    pegasus = build(modeling("pegasus").PegasusForConditionalGeneration)
    pegasus.use_SSTIA = True  # It takes the highest logit of the batch.
    electra = modeling("electra")
    contrast = electra.ErnieHealthPretrainingCriterion(build(electra.ElectraModel).config)
    return [refusal_of(pegasus), refusal_of(contrast)]


def test_what_compares_samples_inside_a_listed_family_is_refused(isolated):
    assert all(isolated(refusals_in_listed_families))


def judge_layer(name, arguments, settings, training):
    def make():
        return paddle.nn.Sequential(paddle.nn.Linear(4, 4), getattr(paddle.nn, name)(*arguments, **settings))

    return compare(make, {"input": np.random.default_rng(0).standard_normal((ROWS, 3, 4), dtype="float32")}, training)


@pytest.mark.parametrize(
    ("name", "arguments", "settings", "training", "mixes"),
    [
        ("BatchNorm1D", [3], {}, True, True),
        ("BatchNorm1D", [3], {}, False, False),
        ("BatchNorm1D", [3], {"use_global_stats": True}, True, False),
        ("BatchNorm1D", [3], {"use_global_stats": False}, False, True),
        ("BatchNorm", [3], {}, True, True),
        ("BatchNorm", [3], {}, False, False),
        ("Softmax", [], {"axis": 0}, True, True),
        ("Softmax", [], {"axis": -3}, True, True),
        ("Softmax", [], {}, True, False),
        ("Flatten", [], {}, True, False),
        ("GRU", [4, 4], {}, True, False),
    ],
)
def test_a_layer_of_paddles_is_refused_if_it_differs_in_parts(isolated, name, arguments, settings, training, mixes):
    verdict = isolated(judge_layer, name, arguments, settings, training)
    assert (verdict.differs, verdict.agrees, bool(verdict.refusal)) == (mixes, not mixes, mixes)


def refusal_of_layer(name, *arguments, **settings):
    return refusal_of(getattr(paddle.nn, name)(*arguments, **settings))


def test_a_layer_whose_output_has_no_row_for_each_sample_is_refused(isolated):
    assert isolated(refusal_of_layer, "Flatten", start_axis=0)
    assert isolated(refusal_of_layer, "GRU", 4, 4, time_major=True)
