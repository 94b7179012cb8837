"""`recompute_layers` gives the stock trainer's update, bit for bit, from fewer activations."""

import contextlib
import copy
import gc
import random
import traceback
from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.nn import functional

from paddle_trainer.compat.device import current_device
from paddle_trainer.levers.recompute.blocks import RecomputeError, recomputing, repeated_blocks
from tests.fitting import cases, test_modes
from tests.fitting import test_backbone as jobs
from tests.support import models, stack, tuning
from tests.support.modes import Mode

slow = partial(pytest.param, marks=pytest.mark.slow)
WIDTH = jobs.WIDTH


def upstream_model(family, head, **config):
    transformers = stack.upstream("transformers")
    if not hasattr(transformers, family + head):
        pytest.skip(f"this stack has no {family}")
    paddle.seed(0)
    config = {"vocab_size": models.VOCABULARY, "pad_token_id": 0} | config
    return getattr(transformers, family + head)(getattr(transformers, f"{family}Config")(**config))


def t5():
    """Its first block hands a bias with a gradient to the others, and its decoder's all read the encoder's output."""
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 2}
    model = upstream_model("T5", "ForConditionalGeneration", **sizes, bos_token_id=0, decoder_start_token_id=0)
    return {"model": model, "rows": models.causal_rows(cases.ROWS)}


def albert():
    """One block, called three times."""
    sizes = {"embedding_size": 8, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = upstream_model("Albert", "ForSequenceClassification", **sizes, num_hidden_layers=3, num_labels=3)
    return {"model": model, "rows": models.classification_rows(cases.ROWS)}


class Experts(nn.Layer):
    """The shapes inside it depend on the data."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.LayerList([jobs.Block() for _ in range(2)])

    def forward(self, hidden):
        tokens = hidden.reshape([-1, WIDTH])
        shares = functional.softmax(self.router(tokens))
        self.penalty, mixed = shares.mean(0).square().sum(), tokens
        for number, expert in enumerate(self.experts):
            if len(chosen := paddle.nonzero(shares.argmax(-1) == number).flatten()):
                mixed = mixed.index_add(chosen, 0, expert(tokens[chosen]) * shares[chosen][:, number : number + 1])
        return mixed.reshape(hidden.shape)


def causal(model):
    return {"model": model, "rows": cases.uneven_rows()}


def frozen(model, *prefixes):
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = any(prefix in name for prefix in prefixes)
    return model


class Tower(nn.Layer):
    def __init__(self, twist=None, blocks=None):
        super().__init__()
        paddle.seed(0)
        self.embedding, self.head = nn.Embedding(models.VOCABULARY, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.LayerList(blocks() if blocks else [jobs.Block(twist, dropout=0.2) for _ in range(3)])

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            block.embedded = [hidden] if block is self.blocks[0] else self.blocks[0].embedded
            hidden = block(hidden)
        logits = self.head(hidden.mean(1))
        penalty = sum(getattr(block, "penalty", 0) for block in self.blocks)
        return functional.cross_entropy(logits, labels) + penalty, logits


def tower(twist=None, blocks=None, step=None):
    case = {"model": Tower(twist, blocks), "rows": models.classification_rows(cases.ROWS)}
    if step:

        def training_step(self, model, inputs):
            return step(self, partial(stack.Trainer.training_step, self), model, self._prepare_inputs(inputs))

        case["trainer_class"] = type("Own", (stack.Trainer,), {"training_step": training_step})
    return case


def keeping_a_penalty(block, hidden):
    block.penalty = hidden.square().mean()
    return hidden


def reaching_outside(block, hidden):
    return hidden * block.embedded[0]


def drawing_in_python(block, hidden):
    return hidden * random.random() + float(np.random.rand())


class Gated(jobs.Block):
    """While its gate is zero, its result shows nothing of what it draws."""

    def __init__(self):
        super().__init__(drawing_in_python)
        self.gate = self.create_parameter([WIDTH], is_bias=True)

    def forward(self, hidden):
        return hidden + self.gate * super().forward(hidden)


def hooking_a_gradient(block, hidden):
    hidden.register_hook(lambda gradient: gradient * 0.5)
    return hidden


def with_batch_norm():
    return [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1D(WIDTH, data_format="NLC"), nn.GELU()) for _ in "ab"]


def with_a_hook():
    model = models.llama()
    block = next(iter(repeated_blocks(model).values()))
    block.mlp.register_forward_post_hook(lambda layer, inputs, output: output * 2)
    return causal(model)


def copying(trainer, step, model, inputs):
    teacher = copy.deepcopy(model)
    for parameter in teacher.head.parameters():
        parameter.set_value(parameter * 0)
    with paddle.no_grad():
        assert not teacher(**inputs)[1].numpy().any()
    return step(model, inputs)


CASES = {
    "llama": lambda: causal(models.llama()),
    "lora": lambda: causal(models.llama(lora=True)),
    "frozen below": lambda: causal(frozen(models.llama(), "embed", "layers.0")),
    "gpt": lambda: causal(models.gpt(dropout=0.2)),
    "bert": lambda: {"model": models.bert(dropout=0.2), "rows": models.classification_rows(cases.ROWS, shortest=4)},
    "t5": t5,
    "cache": lambda: causal(models.llama(use_cache=True)),
    "albert": albert,
    "experts": partial(tower, blocks=lambda: [Experts(), Experts()]),
    "gated": partial(tower, blocks=lambda: [Gated(), Gated()]),
    "hook": with_a_hook,
    "contrastive": lambda: tower() | {"model": jobs.Net(jobs.upstreams(dropout=0.2), jobs.contrastive)},
    "own": tower,
    "batch norm": partial(tower, blocks=with_batch_norm),
    **{
        twist.__name__: partial(tower, twist)
        for twist in (jobs.counting, jobs.averaging, keeping_a_penalty, reaching_outside, drawing_in_python)
    },
    "hooking_a_gradient": partial(tower, hooking_a_gradient),
    **{
        step.__name__: partial(tower, step=step)
        for step in (jobs.fgm, jobs.asking_for_a_gradient, jobs.keeping_the_graph, copying)
    },
}


def train(output_dir, name, **arguments):
    """Also gives the state at the end, the bytes alive as backward first starts, and the warnings."""
    get_rng_state_tracker().reset()  # PaddleNLP 2 seeds it only once in a process
    case, warned, alive = CASES[name](), cases.messages(), []
    if arguments.get("recompute_layers") == "all":
        arguments["recompute_layers"] = len(repeated_blocks(case["model"]))
    trainer = cases.build(output_dir, case, learning_rate=0.01, **arguments)
    backward, count = paddle.Tensor.backward, current_device().allocated().current
    gc.collect()  # or the run before this one would be freed in the middle
    before = count()
    paddle.Tensor.backward = lambda *args, **kwargs: (alive.append(count() - before), backward(*args, **kwargs))
    result = cases.train(trainer)
    paddle.Tensor.backward = backward
    state = cases.flat(trainer.model.state_dict().values())
    return result | {"state": state, "alive": alive[0], "warned": [line for line in warned if "recompute" in line]}


def train_both(output_dir, name, **arguments):
    return [train(output_dir, name, **arguments, recompute_layers=count) for count in ("all", None)]


QUICK = ("lora", "gpt", "t5", "own", "batch norm", "counting", "keeping_a_penalty", "gated", "copying")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CASES])
def test_the_update_is_the_same_from_fewer_activations(isolated, tmp_path, name):
    found, expected = isolated(train_both, tmp_path, name)
    np.testing.assert_array_equal(found["gradients"], expected["gradients"])
    np.testing.assert_array_equal(found["state"], expected["state"])
    assert found["alive"] < 0.75 * expected["alive"]
    assert not found["warned"]


def gradients_of_two_backward_passes(count):
    """GPT's dropout draws from tensor parallelism's generators."""
    get_rng_state_tracker().add("local_seed", 7)
    model, ids = models.gpt(dropout=0.2), paddle.ones([2, 8], "int64")
    with recomputing(model, count):
        loss = model(ids, labels=ids)[0]
        for _ in range(2):
            loss.backward(retain_graph=True)
    return cases.flat(each.grad for each in model.parameters())


def test_a_second_replay_draws_the_same_as_the_first(isolated):
    np.testing.assert_array_equal(*(isolated(gradients_of_two_backward_passes, count) for count in (2, 0)))


def activations_by_count():
    model, ids = frozen(models.llama(num_hidden_layers=4), "embed", "layers.0"), paddle.ones([4, 64], "int64")
    allocated, kept, left = current_device().allocated().current, [], []
    for count in (0, 0, 1, 2, 3):
        with recomputing(model, count):
            before = allocated()
            loss = model(ids, labels=ids)[0]
            kept.append(allocated() - before)
            loss.backward()
        del loss
        left.append(allocated() - before)
    return -np.diff(kept[1:]), left[1:], [name.partition(".")[2] for name in repeated_blocks(model)]


def test_each_further_block_saves_as_much_and_nothing_stays_behind(isolated):
    savings, left, order = isolated(activations_by_count)
    assert order == ["layers.1", "layers.2", "layers.3", "layers.0"]
    assert min(savings) > 0.8 * max(savings) > 0
    assert left == [0] * 4


def bytes_after_each_step(twist):
    model, allocated, found = Tower(twist), current_device().allocated().current, []
    for _ in range(5):
        with contextlib.suppress(MemoryError, OSError), recomputing(model, 3):
            model(paddle.ones([4, 16], "int64"), paddle.ones([4], "int64"))[0].backward()
        paddle.set_grad_enabled(True)
        gc.collect()
        found.append(allocated())
    return found[1:]


def failing_when_replayed(block, hidden):
    if any(frame.name == "backward" for frame in traceback.extract_stack()):
        raise MemoryError
    return hidden


@pytest.mark.parametrize("twist", [keeping_a_penalty, failing_when_replayed])
def test_neither_a_kept_result_nor_a_failed_replay_leaks(isolated, twist):
    assert len(set(isolated(bytes_after_each_step, twist))) == 1


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("gpt", {"micro_batch_size": 3, "loss_chunk_size": 5}),
        ("own", {"micro_batch_size": 3}),
        slow("lora", {"micro_batch_size": 1, "loss_chunk_size": 5, "gradient_accumulation_steps": 2}),
        slow("contrastive", {"micro_batch_size": 3}),
        slow("counting", {"micro_batch_size": 3}),
        slow("fgm", {"micro_batch_size": 3}),
        slow("llama", {"skip_memory_metrics": False}),
    ],
    ids=str,
)
def test_it_works_with_the_other_levers(isolated, tmp_path, name, others):
    found, expected = isolated(train_both, tmp_path, name, **others)
    cases.assert_same_training(found, expected)
    assert not found["warned"]


def beside_upstreams(output_dir, config, count):
    CASES["recomputed"] = lambda: causal(models.llama(recompute=True, **config)) | {"recompute": True}
    return train(output_dir, "recomputed", recompute_layers=count), train(output_dir, "llama")


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("config", "does_nothing"),
    [
        ({"recompute_granularity": "full", "recompute_use_reentrant": False}, True),
        slow({"recompute_granularity": "full", "recompute_use_reentrant": True}, False),
        slow({"recompute_granularity": "core_attn", "recompute_use_reentrant": False}, False),
        slow({"recompute_granularity": "full_attn", "recompute_use_reentrant": True}, False),
    ],
    ids=str,
)
def test_it_works_beside_upstreams_recompute(isolated, tmp_path, config, does_nothing):
    found, expected = isolated(beside_upstreams, tmp_path, config, 2)
    cases.assert_same_training(found, expected)
    assert ["did nothing" in line for line in found["warned"]] == [True] * does_nothing


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("mode", "kind", "size"),
    [
        (Mode("single", "fp16-O1"), "plain", None),
        slow(Mode("stage3"), "plain", None),
        slow(Mode("single", "bf16-O2-master-grad"), "own loss", 2),
        slow(Mode("data"), "plain", None),
        slow(Mode("stage2", "fp16-O2"), "plain", None),
        slow(Mode("stage3"), "own loss", 2),
        slow(Mode("tensor"), "plain", None),
    ],
    ids=str,
)
def test_it_changes_nothing_in_any_mode(start_on_device, tmp_path, mode, kind, size):
    run = partial(mode.run, start_on_device, test_modes.train, tmp_path, kind, micro_batch_size=size, scale_loss=128)
    for (update, figures, _), (true_update, true_figures, _) in zip(run(recompute_layers=2), run(), strict=True):
        np.testing.assert_array_equal(update, true_update)
        assert figures == true_figures


def train_in_stages(output_dir, mode, count):
    warned = cases.messages()
    trainer = mode.trainer(output_dir, config={"num_hidden_layers": 4}, recompute_layers=count, **test_modes.LIKE_SGD)
    return test_modes.outcome(trainer)[0], warned


@pytest.mark.slow
@stack.needs_paddlenlp_3
def test_each_stage_of_a_pipeline_recomputes_as_many_as_it_has(start_on_device, tmp_path):
    run = partial(Mode("pipeline").run, start_on_device, train_in_stages, tmp_path)
    for (update, warned), (true_update, _) in zip(run(3), run(None), strict=True):
        np.testing.assert_array_equal(update, true_update)
        assert not warned


def tune(output_dir, name):
    runs = (tuning.BUILDERS[name](output_dir, recompute_layers=count, **test_modes.LIKE_SGD) for count in (2, None))
    return [test_modes.outcome(trainer)[0] for trainer in runs]


@pytest.mark.slow
@stack.needs_paddlenlp_3
@pytest.mark.parametrize("name", list(tuning.BUILDERS))
def test_it_works_under_upstreams_other_trainers(isolated, tmp_path, name):
    np.testing.assert_array_equal(*isolated(tune, tmp_path, name))


def blocks_of_odd_models():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU())

    def holder(**layers):
        made = models.Mlp()
        for name, layer in layers.items():
            setattr(made, name, layer)
        return made

    shared = jobs.Block()
    odd = [
        holder(first=jobs.Block(), second=jobs.Block()),
        holder(layers=nn.LayerList([nn.LayerList([jobs.Block(), block()]) for _ in "ab"])),
        nn.Sequential(nn.Linear(2, 2), nn.Sequential(block(), block()), nn.Sequential(block(), block(), block())),
        holder(query=Tower(blocks=lambda: [shared, shared]), passage=Tower(blocks=lambda: [jobs.Block()])),
        holder(layers=nn.LayerList([nn.Linear(2, 2) for _ in "ab"])),
        holder(adapters=nn.LayerList([None, None])),
        holder(layers=nn.Sequential(shared, shared)),
    ]
    return [list(repeated_blocks(model)) for model in odd]


def test_blocks_are_found_however_they_are_held(isolated):
    assert isolated(blocks_of_odd_models) == [
        ["first", "second"],
        ["layers.0.0", "layers.0.1", "layers.1.0", "layers.1.1"],
        ["1.0", "1.1", "2.0", "2.1", "2.2"],
        ["query.blocks.0", "passage.blocks.0"],
        [],
        [],
        ["layers.0"],
    ]


def weigh_blocks_that_override_parameters():
    from paddle_trainer.levers.workloads import workload_of

    class Overriding(jobs.Block):
        def parameters(self):  # as PaddleNLP's prompt templates do
            return super().parameters()

    return [workload_of(Tower(blocks=lambda k=kind: [k(), k()])).block_weights for kind in (jobs.Block, Overriding)]


def test_blocks_may_override_parameters(isolated):
    plain, overriding = isolated(weigh_blocks_that_override_parameters)
    assert overriding == plain and len(plain) == 2


def scaling_its_weights(trainer, step, model, inputs):
    loss = trainer.compute_loss(model, inputs)
    model.blocks[0].up.weight.set_value(model.blocks[0].up.weight * 2)
    loss.backward()


def overwriting(block, hidden):
    squashed = paddle.tanh(hidden)
    return squashed.scale_(2)


def taking_a_gradient(block, hidden):
    return hidden + paddle.grad(hidden.square().sum(), hidden, retain_graph=True)[0]


class InPlace(jobs.Block):
    def forward(self, hidden):
        return super().forward(hidden.scale_(2))


REFUSED = {
    "Mlp has no repeated blocks": dict,
    "has only 3 repeated blocks, such as Block": lambda: tower() | {"recompute_layers": 4},
    "to_static": cases.static_mlp,
    "Block: it made other tensors": partial(tower, step=scaling_its_weights),
    "changes in place a tensor that backward needs": lambda: tower(overwriting) | {"recompute_layers": 3},
    "takes a gradient inside its forward": partial(tower, taking_a_gradient),
    "InPlace: it changes its input": partial(tower, blocks=lambda: [InPlace(), InPlace()]),
}


def refuse_all(output_dir):
    for words, case in REFUSED.items():
        paddle.set_grad_enabled(True)
        with pytest.raises(RecomputeError, match=words):
            cases.build(output_dir, {"recompute_layers": 1} | case()).train()
    for bad in (-1, 1.5, "all"):
        with pytest.raises(ValueError, match="recompute_layers"):
            stack.arguments(output_dir, recompute_layers=bad)


def test_what_cannot_be_recomputed_is_refused_with_its_reason(isolated, tmp_path):
    isolated(refuse_all, tmp_path)
