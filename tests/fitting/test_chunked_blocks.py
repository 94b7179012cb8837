"""`block_chunk_size` gives the gradient of whole rows, and leaves the user's code as it runs without it."""

import contextlib
import gc
import zlib  # noqa: F401  Paddle 2.6 crashes unless zlib is loaded before it.
from functools import partial

import numpy as np
import paddle
import pytest

from paddle_trainer.compat.checkpointing import recompute_set
from paddle_trainer.compat.operators import LINEAR, MATMUL
from paddle_trainer.compat.patching import intercepted
from paddle_trainer.levers.chunked_blocks import parts
from paddle_trainer.levers.chunked_blocks.blocks import BlockChunkError, BlockChunking, BlockChunks
from paddle_trainer.levers.recompute.blocks import recomputing
from tests.fitting import cases, jobs, test_families, test_modes
from tests.fitting.test_families import LENGTH, ROWS
from tests.support import models, stack, tuning
from tests.support.modes import Mode

slow = partial(pytest.param, marks=pytest.mark.slow)
INNER = 20  # the MLPs' width. No other axis has it, or twice it.
LISTED = [path for path in (*parts._ATTENTIONS, *parts._MLPS) if path.startswith(f"{stack.UPSTREAM}.transformers.")]
FAMILIES = sorted({path.split(".")[2] for path in LISTED})


def chunking(model, size, warnings=None):
    def warn(message):
        assert warnings is not None, message
        warnings.append(message)

    return BlockChunking(model, BlockChunks(size), warn).applied()


@contextlib.contextmanager
def noting_shapes(shapes):
    """Of the products that any code makes, and of what `where` makes, as for a mask."""

    def note(operator, *args, **kwargs):
        result = operator(*args, **kwargs)
        shapes.add(tuple(result.shape))
        return result

    with (
        MATMUL.subscribed(note, always=True),
        LINEAR.subscribed(note, always=True),
        intercepted(paddle, "where", note, always=True),
    ):
        yield


def outputs_and_gradient(model, batch, context, **options):
    """Every token has a cotangent, so those in the padding count too."""
    paddle.seed(1)
    shapes = set()
    with context, noting_shapes(shapes):
        inputs = {name: paddle.to_tensor(values) for name, values in batch.items()}
        outputs = test_families.tensors_in(model(**inputs, **options))
        random = np.random.default_rng(0)
        cotangents = [paddle.to_tensor(random.standard_normal(each.shape), each.dtype) for each in outputs]
        sum((output * each).sum() for output, each in zip(outputs, cotangents, strict=True)).backward()
    return cases.flat(outputs), test_families.take_gradient(model), shapes


def compare(make, batch, size=5 * ROWS, around=lambda model: contextlib.nullcontext(), **options):
    """Returns the larger distance from whole rows, and which of a whole row's large tensors were made all the same."""
    expected = outputs_and_gradient(test_families.ready(make, True), batch, contextlib.nullcontext(), **options)
    assert large_among(expected[2]) >= {"mlp", "scores"}
    model = test_families.ready(make, True)
    with chunking(model, size):
        found = outputs_and_gradient(model, batch, around(model), **options)
    return max(map(cases.distance, found[:2], expected[:2])), large_among(found[2])


def large_among(shapes):
    large = set()
    for shape in shapes:
        if shape[-2:] in ((LENGTH, INNER), (LENGTH, 2 * INNER)):  # the gate may be fused with the projection
            large.add("mlp")
        if len(shape) == 4 and shape[2] == LENGTH <= shape[3]:
            large.add("mask" if shape[1] == 1 else "scores")
    return large


def causal_lm(family, **config):
    [kind] = [kind for kind in test_families.heads_of(family) if "ForCausalLM" in kind.__name__][:1]
    inner = 2 * INNER if family == "qwen" else INNER  # it counts both halves
    return test_families.build(kind, intermediate_size=inner, **test_families.OVERRIDES.get(family, {}) | config)


def judge_family(family):
    """Rows with padding on either side, and with grouped queries. Chunks of 5 leave 2 positions, and of 11 leave 1."""
    make = partial(causal_lm, family, num_key_value_heads=1)
    batches = [test_families.masked(), {"input_ids": test_families.tokens()}]
    return [compare(make, batch, positions * ROWS) for batch, positions in zip(batches, (5, 11), strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_listed_family_is_the_same_in_chunks_and_makes_nothing_large(isolated, family):
    attention = {"mask", "scores"}
    stays_whole = {"gemma3_text": {"mask"}, "gpt": {"mlp"}, "mistral": attention, "qwen": attention}.get(family, set())
    for distance, large in isolated(judge_family, family):
        assert distance < 1e-5 and large <= stays_whole


def llama(**config):
    return causal_lm("llama", **config)


def masked_by(mask):
    return {"input_ids": test_families.tokens(), "attention_mask": mask}


def two_samples_in_a_row():
    sample = np.arange(LENGTH) >= 7
    return np.tile(np.tril(sample[:, None] == sample), (ROWS, 1, 1))


def with_a_cache():
    """Prefix tuning trains keys and values that come before the row's own."""
    peft, reorder = stack.upstream("peft"), stack.upstream("peft.prefix").llama_postprocess_past_key_value
    config = peft.PrefixConfig(num_prefix_tokens=3, num_attention_heads=2, num_hidden_layers=2, hidden_size=16)
    return compare(lambda: peft.PrefixModelForCausalLM(llama(), config, reorder), test_families.masked())


def with_no_mask_at_all():
    """PaddleNLP's attention then makes a causal one from the shape of its scores."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("USE_CASUAL_MASK", "True")
        return compare(llama, {"input_ids": test_families.tokens()})


def with_packed_samples():
    """Without a fused kernel PaddleNLP ignores the ends, and so must a chunk."""
    ends = np.tile(np.where(np.arange(LENGTH) < 7, 7, LENGTH).astype("int32"), (ROWS, 1, 1))
    return compare(llama, {"input_ids": test_families.tokens(), "attn_mask_startend_row_indices": ends[..., None]})


def lora(**settings):
    peft = stack.upstream("peft")
    config = peft.LoRAConfig(target_modules=[".*v_proj.*", ".*up_proj.*"], r=4, lora_alpha=4, **settings)
    model = peft.LoRAModel(llama(), config)
    model.mark_only_lora_as_trainable()
    return model


def with_lora(**settings):
    return compare(partial(lora, **settings), test_families.masked())


def with_an_adapter_off():
    """Its weights must get no gradient at all, or weight decay would change them."""

    def make():
        model = lora()
        for name, layer in model.named_sublayers():
            if name.endswith("up_proj"):
                layer.disable_lora = True
        return model

    return compare(make, test_families.masked())


def with_only(trained):
    def make():
        model = llama()
        for name, parameter in model.named_parameters():
            parameter.stop_gradient = trained not in name
        return model

    return compare(make, test_families.masked())


def with_upstreams_recompute(**config):
    def make():
        model = llama(recompute=True, **config)
        for layer in model.sublayers():
            layer.enable_recompute = True
        return model

    return compare(make, test_families.masked())


def with_a_sliding_window():
    layers = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    return compare(partial(causal_lm, "gemma3_text", **layers), test_families.masked())


needs_recompute = pytest.mark.skipif(stack.OLD_PADDLE, reason="Paddle 2 cannot recompute on a CPU")
needs_recent = pytest.mark.skipif(stack.OLD_PADDLE, reason="PaddleNLP 2 takes no ends of samples")
needs_formers = pytest.mark.skipif(not stack.FORMERS, reason="needs PaddleFormers")
# Each with what may be made whole, and the stacks that have it.
VARIANTS = {
    "a position at a time": (lambda: compare(llama, test_families.masked(), size=1), set(), ()),
    "a square mask": (lambda: compare(llama, masked_by(two_samples_in_a_row())), {"mask"}, ()),
    "no mask": (with_no_mask_at_all, set(), stack.needs_paddlenlp_3),
    "packed samples": (with_packed_samples, set(), needs_recent),
    "a sliding window": (with_a_sliding_window, {"mask"}, needs_formers),
    "alibi": (lambda: compare(partial(llama, alibi=True), test_families.masked()), set(), stack.needs_paddlenlp),
    "fused projections": (
        lambda: compare(partial(llama, fuse_attention_qkv=True, fuse_attention_ffn=True), test_families.masked()),
        set(),
        stack.needs_paddlenlp,
    ),
    "a cache that is read": (with_a_cache, {"mask"}, stack.needs_paddlenlp),
    "a cache that is returned": (lambda: compare(llama, test_families.masked(), use_cache=True), set(), ()),
    "the weights of attention": (
        lambda: compare(partial(causal_lm, "phi3" if stack.FORMERS else "llama"), test_families.masked(), **WEIGHTS),
        {"mask", "scores"},
        (),
    ),
    "lora": (with_lora, set(), ()),
    "pissa": (partial(with_lora, pissa=True), set(), stack.needs_paddlenlp),
    "an adapter that is off": (with_an_adapter_off, set(), ()),
    "frozen inputs": (partial(with_only, "layers.1.mlp.up_proj"), set(), ()),
    "frozen queries": (partial(with_only, "layers.0.self_attn.v_proj"), set(), ()),
    "recompute_layers": (
        lambda: compare(llama, test_families.masked(), around=partial(recomputing, count=2)),
        set(),
        (),
    ),
    **{
        f"recompute {granularity} {is_reentrant}": (
            partial(with_upstreams_recompute, recompute_granularity=granularity, recompute_use_reentrant=is_reentrant),
            set(),
            stack.needs_paddlenlp_3,
        )
        for granularity in ("full", "core_attn")
        for is_reentrant in (True, False)
    },
}
WEIGHTS = {"output_attentions": True, "return_dict": True}


def judge_variant(name):
    return VARIANTS[name][0]()


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks) for name, (_, _, marks) in VARIANTS.items()])
def test_a_variant_is_the_same_in_chunks(isolated, name):
    distance, large = isolated(judge_variant, name)
    assert distance < 1e-5 and large <= VARIANTS[name][1]


def differentiate(way, size):
    """Returns the gradient, and how often a hook that clips one of the MLP's was called."""
    model, given = test_families.ready(llama, True), []
    weight = next(layer for layer in model.sublayers() if parts.is_mlp(layer)).down_proj.weight
    weight.register_hook(lambda gradient: given.append(None) or gradient.clip(-0.01, 0.01))
    batch = {name: paddle.to_tensor(values) for name, values in test_families.labelled().items()}
    with chunking(model, size):
        loss = model(**batch)[0]
        if way != "backward":
            others = {"grad of a weight": [], "grad through all blocks": model.parameters()[:1]}[way]
            gradients = paddle.grad(loss, [weight, *others])
            assert all(each.grad is None for each in model.parameters())
            return cases.flat(gradients), len(given)
        loss.backward()
    return test_families.take_gradient(model), len(given)


@pytest.mark.parametrize("way", ["backward", "grad of a weight", "grad through all blocks"])
def test_hooks_on_weights_and_paddle_grad_work_as_on_whole_rows(isolated, way):
    gradient, calls = isolated(differentiate, way, 5 * ROWS)
    true_gradient, true_calls = isolated(differentiate, way, 1000)
    assert cases.distance(gradient, true_gradient) < 1e-5 and calls == true_calls


def slopes_with_dropout(place, checkpointing):
    """The loss's slope along its gradient, by that gradient and by a difference of losses with the same draws."""
    family = "llama" if stack.FORMERS else "gpt"
    rates = {"attention_dropout": 0.5, "attention_probs_dropout_prob": 0.5}
    make = partial(causal_lm, family, **rates)
    if place == "the MLP":
        make = partial(lora, lora_dropout=0.5)
    model = test_families.ready(make, True)
    for layer in model.sublayers():
        if isinstance(layer, paddle.nn.Dropout):
            layer.p = 0.5
    ids = paddle.to_tensor(test_families.labelled()["labels"])  # no padding, under which the loss is not smooth
    batch = {"input_ids": ids, "labels": ids}
    around = {
        "none": contextlib.nullcontext,
        "ours": partial(recomputing, model, 2),
        "upstream's": partial(recompute_set, model, True),
    }[checkpointing]

    def loss(seed=1):
        paddle.seed(seed)
        return model(**batch)[0]

    with chunking(model, 5 * ROWS):
        with around():
            loss().backward()
        gradients = {each: each.grad.numpy() for each in model.parameters() if each.grad is not None}
        norm = np.linalg.norm(np.concatenate([each.ravel() for each in gradients.values()]))
        losses = []
        for step in (0.002, -0.004):
            for parameter, gradient in gradients.items():
                parameter.set_value(parameter.numpy() + step * gradient / norm)
            losses.append(float(loss()))
        assert float(loss(seed=2)) != losses[-1]
    return norm, (losses[0] - losses[1]) / 0.004


@pytest.mark.parametrize("place", ["attention", "the MLP"])
@pytest.mark.parametrize("checkpointing", ["none", "ours", pytest.param("upstream's", marks=needs_recompute)])
def test_backward_drops_what_forward_dropped(isolated, place, checkpointing):
    by_gradient, by_difference = isolated(slopes_with_dropout, place, checkpointing)
    assert by_gradient == pytest.approx(by_difference, rel=2e-3)


# The user's code


@pytest.mark.parametrize("place", [name for name in jobs.PLACES if name != "between_batches"])
def test_the_users_code_runs_as_under_the_stock_trainer(isolated, tmp_path, place):
    """It centres each tensor over its samples and counts its calls, and comes into the job after a step."""
    job = jobs.Job(parts=((place, "counting", 1), (place, "centring", 2)))
    expected = isolated(job.run, tmp_path / "stock", stock=True)
    jobs.assert_as_stock(isolated(job.run, tmp_path, block_chunk_size=7 * jobs.BATCH), expected)


def what_a_hook_sees(name, is_chunked):
    """The hook is there for forward alone, as one that `compute_loss` adds and removes."""
    model, seen, warnings = test_families.ready(llama, True), [], []
    [layer] = [layer for path, layer in model.named_sublayers() if path.endswith(name)]
    forward = layer.forward

    def watched(*args, **kwargs):
        result = forward(*args, **kwargs)
        seen.extend(each.numpy() for each in test_families.tensors_in((args, kwargs, result)))
        return result

    with chunking(model, 5 * ROWS if is_chunked else 1000, warnings):
        layer.forward = watched
        loss = model(**{name: paddle.to_tensor(values) for name, values in test_families.labelled().items()})[0]
        del layer.forward
        loss.backward()
    return seen, warnings


@pytest.mark.parametrize("name", ["layers.0", "layers.0.self_attn", "layers.0.mlp.up_proj"])
def test_code_inside_a_block_gets_the_whole_row_and_the_whole_mask(isolated, name):
    seen, warnings = isolated(what_a_hook_sees, name, True)
    for found, expected in zip(seen, isolated(what_a_hook_sees, name, False)[0], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert "is your own code" in warnings[0]


def mix_tokens_in_the_mlp():
    def make():
        model = llama()
        mlp = next(layer for layer in model.sublayers() if parts.is_mlp(layer))
        mlp.down_proj = paddle.nn.Sequential(mlp.down_proj, paddle.nn.Softmax(axis=1))
        return model

    model, warnings = test_families.ready(make, True), []
    found = outputs_and_gradient(model, test_families.masked(), chunking(model, ROWS, warnings))
    expected = outputs_and_gradient(model, test_families.masked(), contextlib.nullcontext())
    return cases.distance(found[1], expected[1]), warnings


def test_a_layer_of_paddles_that_may_mix_tokens_keeps_its_mlp_whole(isolated):
    distance, warnings = isolated(mix_tokens_in_the_mlp)
    assert distance < 1e-5 and "not known to treat tokens independently" in warnings[0]


def mix_tokens_in(place, size):
    """The user's code subtracts the mean over tokens, which a chunk would take over its own."""
    model, warnings = test_families.ready(llama, True), []
    module = test_families.modeling("llama")
    mlp = next(layer for layer in model.sublayers() if parts.is_mlp(layer))
    attention = next(filter(parts.attention_style, model.sublayers()))

    def centring(function):
        def centred(*args, **kwargs):
            first, *rest = test_families.tensors_in(function(*args, **kwargs))
            first = first - first.mean(1, keepdim=True)
            return (first, *rest) if rest else first

        return centred

    if place == "a subclass":
        mlp.__class__ = type(type(mlp).__name__, (type(mlp),), {"forward": centring(type(mlp).forward)})
    elif place == "upstream's class":
        type(mlp).forward = centring(type(mlp).forward)
    elif stack.FORMERS:
        module.ALL_ATTENTION_FUNCTIONS["eager"] = centring(module.ALL_ATTENTION_FUNCTIONS["eager"])
    elif hasattr(attention, "attn_func"):
        attention.attn_func = centring(attention.attn_func)
    else:
        module.scaled_dot_product_attention = centring(module.scaled_dot_product_attention)
    return outputs_and_gradient(model, test_families.masked(), chunking(model, size, warnings))[1]


@pytest.mark.parametrize("place", ["a subclass", "upstream's class", "the function of attention"])
def test_code_that_replaces_upstreams_gets_the_whole_row(isolated, place):
    assert cases.distance(isolated(mix_tokens_in, place, 5 * ROWS), isolated(mix_tokens_in, place, 1000)) < 1e-5


# Errors


def go_wrong(how):
    model = test_families.ready(llama, True)
    mlp = next(layer for layer in model.sublayers() if parts.is_mlp(layer))
    batch = {name: paddle.to_tensor(values) for name, values in test_families.labelled().items()}
    with chunking(model, ROWS, []), recompute_set(model, how == "a passing hook"):
        if how == "a second derivative":
            hidden = paddle.rand([ROWS, LENGTH, 16])
            hidden.stop_gradient = False
            paddle.grad(mlp(hidden).sum(), hidden, create_graph=True)
        hook = mlp.register_forward_post_hook(lambda *_: None)
        if how != "a passing hook":
            hook.remove()
        loss = model(**batch)[0]
        hook.remove()
        if how == "new weights":
            mlp.down_proj.weight.set_value(2 * mlp.down_proj.weight)
        loss.backward(retain_graph=how == "a kept graph")


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("a second derivative", "differentiated again"),
        ("a kept graph", "differentiated only once"),
        ("new weights", "changed since forward"),
        pytest.param("a passing hook", "only some of its calls", marks=needs_recompute),
    ],
)
def test_what_would_change_the_gradient_is_an_error(isolated, how, words):
    with pytest.raises(BlockChunkError, match=f"MLP in chunks.*{words}"):
        isolated(go_wrong, how)


def train_keeping_the_graph(output_dir, **arguments):
    def loss_of(trainer, model, inputs):
        loss, logits = model(**inputs)[:2]
        logits.square().mean().backward(retain_graph=True)
        return loss, logits

    said = cases.messages()
    case = {"model": models.llama(), "rows": cases.uneven_rows(), "trainer_class": cases.with_loss(loss_of)}
    return cases.train(cases.build(output_dir, case, **arguments)) | {"said": said}


def test_a_step_that_keeps_its_graph_runs_whole(isolated, tmp_path):
    found = isolated(train_keeping_the_graph, tmp_path / "chunked", block_chunk_size=21)
    cases.assert_same_training(found, isolated(train_keeping_the_graph, tmp_path))
    assert sum("leaves the blocks whole" in line for line in found["said"]) == 1


def train_a_classifier(output_dir):
    cases.build(output_dir, {"model": models.Mlp(), "rows": models.mlp_rows()}, block_chunk_size=8).train()


def test_a_model_with_no_listed_part_is_refused(isolated, tmp_path):
    with pytest.raises(BlockChunkError, match="block_chunk_size=8: Mlp has no MLP or attention"):
        isolated(train_a_classifier, tmp_path)


def bytes_left_after_failures():
    """Paddle keeps for ever the arguments of a PyLayer that raised."""
    model = models.llama(hidden_size=64, num_hidden_layers=4)
    batch = {name: paddle.to_tensor(values) for name, values in models.collate(models.causal_rows(4, 128).rows).items()}

    def fail(*_, **__):
        raise MemoryError

    def attempt(fails):
        with contextlib.suppress(MemoryError, OSError), chunking(model, 128):
            loss = model(**batch)[0]
            with MATMUL.subscribed(fail if fails else lambda call, *args, **kwargs: call(*args, **kwargs), always=True):
                loss.backward()
        paddle.set_grad_enabled(True)

    levels = []
    for fails in (False, True, True):
        attempt(fails)
        gc.collect()
        levels.append(paddle.base.core.host_memory_stat_current_value("Allocated", 0))
    return levels


def test_a_failed_backward_leaves_nothing_behind(isolated):
    first, *later = isolated(bytes_left_after_failures)
    assert max(later) - first < 4 * 128 * 64 * 4  # one hidden state


# In a trainer


def train_with(output_dir, **arguments):
    if arguments.get("offload_activations"):
        jobs.always_nearly_full()
    rows = models.causal_rows(12, 40, shortest=20)
    case = {"model": models.llama(num_key_value_heads=1), "rows": rows, "per_device_train_batch_size": 3}
    trainer = cases.build(output_dir, case, gradient_accumulation_steps=2, **arguments)
    return cases.train(trainer) | {"evaluated": trainer.evaluate()["eval_loss"]}


@pytest.mark.parametrize(
    "others",
    [
        {"skip_memory_metrics": False},
        {"offload_activations": True},
        {"micro_batch_size": 2, "loss_chunk_size": 16, "recompute_layers": 2, "offload_activations": True},
    ],
    ids=" ".join,
)
def test_it_combines_with_the_other_levers(isolated, tmp_path, others):
    found = isolated(train_with, tmp_path / "chunked", block_chunk_size=21, **others)
    expected = isolated(train_with, tmp_path)
    cases.assert_same_training(found, expected)
    assert found["evaluated"] == pytest.approx(expected["evaluated"], rel=1e-5)


def tune(output_dir, build, **arguments):
    shapes = set()
    trainer = build(output_dir, per_device_train_batch_size=2, **test_modes.LIKE_SGD | arguments)
    with noting_shapes(shapes):
        update = test_modes.outcome(trainer)[0]
    return update, {shape[2] for shape in shapes if len(shape) == 4 and shape[1] > 1}


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("build", [partial(tuning.sft, zero_padding=True), slow(tuning.dpo)], ids=["sft", "dpo"])
def test_upstreams_trainers_get_the_same_update_from_packed_rows(isolated, tmp_path, build):
    update, queries = isolated(tune, tmp_path / "chunked", build, block_chunk_size=22)
    expected = isolated(tune, tmp_path, build)
    assert cases.distance(update, expected[0]) < 1e-5 and 11 in queries - expected[1]


def train_in(output_dir, mode, **arguments):
    """The ranks' rows differ in length, and so in their numbers of chunks."""
    said, shapes = cases.messages(), set()
    rows = models.causal_rows(48, 40, shortest=10)
    if mode.layout == "pipeline":
        rows = models.causal_rows(48, 40)
    trainer = mode.trainer(output_dir, rows=rows, per_device_train_batch_size=2, **test_modes.LIKE_SGD | arguments)
    with noting_shapes(shapes):
        update = test_modes.outcome(trainer)[0]
    return update, max(shape[2] for shape in shapes if len(shape) == 4), said


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("mode", "tolerance"),
    [
        (Mode("data"), 1e-5),
        (Mode("single", "bf16-O2-master-grad"), 3e-2),
        slow(Mode("single", "fp16-O1"), 5e-3),
        slow(Mode("single", "fp16-O2"), 5e-3),
        *(slow(Mode(layout), 1e-5) for layout in ("stage1", "stage2", "stage3", "tensor", "pipeline")),
    ],
    ids=str,
)
def test_ranks_and_half_precision_get_the_same_update(start_on_device, tmp_path, mode, tolerance):
    run = partial(mode.run, start_on_device, train_in)
    for found, expected in zip(run(tmp_path / "chunked", block_chunk_size=14), run(tmp_path), strict=True):
        update, most_queries, said = found
        assert cases.distance(update, expected[0]) < tolerance
        assert most_queries == 7 < expected[1]
        assert any("leaves LlamaMLP whole" in line for line in said) == (mode.layout == "stage3")


def train_in_sequence_parallel(output_dir, mode, **arguments):
    said, rows = cases.messages(), models.causal_rows(16, 16)
    config = {"sequence_parallel": True, "seq_length": 16}
    trainer = mode.trainer(output_dir, config=config, rows=rows, **test_modes.LIKE_SGD | arguments)
    return test_modes.outcome(trainer)[0], said


@stack.needs_paddlenlp_3
@pytest.mark.slow
def test_ranks_that_share_a_samples_tokens_run_whole(start_on_device, tmp_path):
    run = partial(Mode("tensor").run, start_on_device, train_in_sequence_parallel)
    for (update, said), expected in zip(run(tmp_path / "chunked", block_chunk_size=14), run(tmp_path), strict=True):
        assert cases.distance(update, expected[0]) < 1e-5
        assert any("the ranks share a sample's tokens" in line for line in said)
