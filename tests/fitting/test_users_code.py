"""Jobs in which running the user's code once more, or on a part of the batch, would change the update."""

import itertools
import logging
import random
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

from paddle_trainer.levers.known_code import provenance
from paddle_trainer.levers.recompute.blocks import RecomputeError
from paddle_trainer.units import MIB
from tests.fitting import cases, jobs
from tests.support import models, stack
from tests.support.device import set_device_capacity
from tests.support.training import callback

WIDTH = 32


def update(output_dir, case, *, stock=False, **arguments):
    """What plain SGD adds to the parameters."""
    paddle.seed(0)
    case = case(stack.StockTrainer if stock else stack.Trainer)
    model, schedule = case["model"], paddle.optimizer.lr.StepDecay(0.1, 1000)
    optimizers = paddle.optimizer.SGD(schedule, parameters=model.parameters()), schedule
    case["extras"] = case.get("extras", {}) | {"optimizers": optimizers}
    before = cases.flat(model.parameters())
    cases.build(output_dir, {"per_device_train_batch_size": 8, "max_steps": 4} | case, **arguments).train()
    return cases.flat(model.parameters()) - before


def both_ways(output_dir, case, **arguments):
    expected, said = update(output_dir, case, stock=True), cases.messages(logging.INFO)
    return update(output_dir, case, **arguments), expected, said


class Classifier(nn.Layer):
    def __init__(self, blocks, run=lambda block, hidden: block(hidden)):
        super().__init__()
        self.embedding, self.head = nn.Embedding(models.VOCABULARY, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks, self.run = nn.LayerList(blocks), run

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = self.run(block, hidden)
        return functional.cross_entropy(self.head(hidden.mean(1)), labels), hidden


def classifying(kind, model):
    return {"model": model, "rows": models.classification_rows(32, 12), "trainer_class": kind}


class Experts(nn.Layer):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), nn.LayerList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, hidden):
        gates = functional.softmax(self.router(hidden))
        mixed = sum(gates[..., number : number + 1] * expert(hidden) for number, expert in enumerate(self.experts))
        return jobs.Balancing.apply(hidden + mixed, gates.mean([0, 1]).square().sum())


def experts(kind):
    return classifying(kind, Classifier([Experts(), Experts()]))


def test_experts_with_a_hidden_balancing_loss_run_whole_and_one_line_says_why(isolated, tmp_path):
    found, expected, said = isolated(both_ways, tmp_path, experts, micro_batch_size=1)
    np.testing.assert_array_equal(found, expected)
    [line] = (line for line in said if line.startswith("Micro-batches"))
    assert all(words in line for words in ("Classifier is your own code", "offloaded", "micro_batch_weight"))


def skipping(kind):
    blocks = [nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0) for _ in range(4)]
    return classifying(
        kind, Classifier(blocks, lambda block, hidden: hidden if random.random() < 0.2 else block(hidden))
    )


def test_an_encoder_skips_the_same_blocks(isolated, tmp_path):
    found, expected, said = isolated(both_ways, tmp_path, skipping, micro_batch_size=3)
    assert cases.distance(found, expected) < 1e-5
    assert any("TransformerEncoderLayer runs in parts" in line for line in said)


def swapping_halves(kind):
    class Swapping(kind):
        def _prepare_inputs(self, inputs):
            inputs = super()._prepare_inputs(inputs)
            if self.state.global_step < 1:
                return inputs
            return {name: paddle.concat([each[:, :8], each[:, 8:].roll(1, 0)], 1) for name, each in inputs.items()}

    return {"model": models.llama(), "rows": models.causal_rows(32), "trainer_class": Swapping}


def lengthening(kind):
    class Lengthening(kind):
        calls = 0

        def _prepare_inputs(self, inputs):
            self.calls += 1
            return {name: each[:, : 4 * self.calls] for name, each in super()._prepare_inputs(inputs).items()}

    return {"model": models.llama(), "rows": models.causal_rows(32), "trainer_class": Lengthening}


@pytest.mark.parametrize("case", [swapping_halves, lengthening])
@pytest.mark.parametrize("setting", [{"micro_batch_size": 2}, {"memory_budget": "90%"}], ids=str)
def test_an_override_of_prepare_inputs_sees_each_batch_once(isolated, tmp_path, case, setting):
    found, expected, _ = isolated(both_ways, tmp_path, case, **setting)
    assert cases.distance(found, expected) < 1e-5


class Wrapper(nn.Layer):
    """From its tenth call on, each sample takes its second half from its neighbour."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, 0

    def forward(self, **inputs):
        self.calls += 1
        if self.calls >= 10:
            inputs = {name: paddle.concat([each[:, :8], each[:, 8:].roll(1, 0)], 1) for name, each in inputs.items()}
        return self.inner(**inputs)


def wrapping(kind):
    class Wrapping(kind):
        def _wrap_model(self, model, training=True):
            return Wrapper(super()._wrap_model(model, training))

    return {"model": models.llama(), "rows": models.causal_rows(96), "trainer_class": Wrapping, "max_steps": 12}


def test_a_wrapper_of_the_users_around_the_model_sees_whole_batches(isolated, tmp_path):
    found, expected, _ = isolated(both_ways, tmp_path, wrapping, micro_batch_size=2)
    assert cases.distance(found, expected) < 1e-5


def predict_with_another_model(output_dir, **arguments):
    """Gives the logits, and how often the other model ran."""
    rows, calls = models.causal_rows(8), []
    trainer = cases.build(output_dir, {"model": models.llama(), "rows": rows}, **arguments)
    other = models.llama()
    other.lm_head.register_forward_pre_hook(lambda *_: calls.append(1))
    batch = {name: paddle.to_tensor(each) for name, each in models.collate(rows.rows).items()}
    return trainer.prediction_step(other, batch, False)[1].numpy(), len(calls)


def test_a_model_that_is_handed_to_a_step_is_looked_at_too(isolated, tmp_path):
    found, calls = isolated(predict_with_another_model, tmp_path, micro_batch_size=2)
    np.testing.assert_allclose(found, isolated(predict_with_another_model, tmp_path)[0], atol=1e-5)
    assert calls == 1


def with_registered_attention(kind):
    """From its twentieth call on, the attention lets the samples of a batch affect each other."""
    registry, calls = stack.upstream("nn.attention.interface").ALL_ATTENTION_FUNCTIONS, itertools.count()

    def attend(*args, **kwargs):
        output, weights = registry["eager"](*args, **kwargs)
        return (output if next(calls) < 20 else output - output.mean(0)), weights

    registry.register("mine", attend)
    model = models.llama()
    model.config._attn_implementation = "mine"
    return {"model": model, "rows": models.causal_rows(96), "trainer_class": kind, "max_steps": 12}


@pytest.mark.skipif(not stack.FORMERS, reason="the registry is PaddleFormers'")
def test_a_function_that_is_registered_with_upstream_sees_whole_batches(isolated, tmp_path):
    found, expected, said = isolated(both_ways, tmp_path, with_registered_attention, micro_batch_size=2)
    assert cases.distance(found, expected) < 1e-5
    assert any("ALL_ATTENTION_FUNCTIONS.mine" in line for line in said)


def find_a_patch_from_an_installed_package():
    trainer = cases.build("output", {"model": models.llama(), "rows": models.causal_rows(8)})
    before = provenance.unknown_code(trainer, "training_step")
    package = sys.modules["our_company"] = types.ModuleType("our_company")
    package.__file__ = str(Path(paddle.__file__).parents[1] / "our_company.py")
    exec("def softmax(values, axis): return values", vars(package))
    functional.softmax = package.softmax
    return before, provenance.unknown_code(trainer, "training_step")


def find_a_patch_on_a_loss_that_forward_makes():
    trainer = cases.build("output", {"model": models.bert(), "rows": models.classification_rows(8)})
    before = provenance.unknown_code(trainer, "training_step")
    nn.CrossEntropyLoss.forward = lambda self, logits, labels: logits.max()
    return before, provenance.unknown_code(trainer, "training_step")


@pytest.mark.skipif(stack.FORMERS, reason="PaddleFormers has no BERT")
def test_a_layer_that_exists_only_during_a_pass_is_looked_at_too(isolated):
    assert isolated(find_a_patch_on_a_loss_that_forward_makes) == (None, "CrossEntropyLoss.forward has been replaced")


def test_the_users_code_may_be_an_installed_package(isolated):
    assert isolated(find_a_patch_from_an_installed_package) == (None, "paddle.nn.functional.softmax has been replaced")


SWITCH = {"adapter": 0}


class Adapted(nn.Layer):
    """The second matrices are zero, so either adapter gives the same output."""

    def __init__(self):
        super().__init__()
        self.active, self.base = 0, nn.Linear(WIDTH, WIDTH)
        self.firsts = nn.LayerList(nn.Linear(WIDTH, 4, bias_attr=False) for _ in range(2))
        self.seconds = nn.LayerList(nn.Linear(4, WIDTH, nn.initializer.Constant(0), False) for _ in range(2))

    def forward(self, hidden):
        active = self.active or SWITCH["adapter"]
        return (self.base(hidden) + self.seconds[active](self.firsts[active](hidden))).tanh()


def two_adapters(kind, switch):
    class Both(kind):
        def compute_loss(self, model, inputs):
            losses = []
            for adapter in (0, 1):
                switch(model, adapter)
                losses.append(model(**inputs)[0])
            return losses[0] + 2 * losses[1]

    return classifying(Both, Classifier([Adapted(), Adapted()]))


def switched_by_an_attribute(kind):
    return two_adapters(kind, lambda model, adapter: [setattr(block, "active", adapter) for block in model.blocks])


def switched_by_a_global(kind):
    return two_adapters(kind, lambda model, adapter: SWITCH.update(adapter=adapter))


def test_a_block_is_recomputed_with_the_adapter_that_it_had(isolated, tmp_path):
    found, expected, _ = isolated(both_ways, tmp_path, switched_by_an_attribute, recompute_layers=2)
    np.testing.assert_array_equal(found, expected)


def switch_out_of_sight(output_dir):
    with pytest.raises(RecomputeError) as error:
        update(output_dir, switched_by_a_global, recompute_layers=2)
    return str(error.value), paddle.is_grad_enabled()


def test_a_switch_that_is_out_of_sight_names_the_block_and_leaves_gradients_on(isolated, tmp_path):
    message, has_gradients = isolated(switch_out_of_sight, tmp_path)
    assert message.startswith("Cannot recompute Adapted: it made other tensors") and has_gradients


def with_and_without_lora(kind):
    """Upstream's own layers, whose adapter is off again by the time of backward."""

    class Both(kind):
        def compute_loss(self, model, inputs):
            adapted = model(**inputs)[0]
            model.disable_lora()
            plain = model(**inputs)[0]
            return adapted * plain.detach()

        def training_step(self, model, inputs):
            model.enable_lora()
            return super().training_step(model, inputs)

    return {"model": models.llama(lora=True), "rows": models.causal_rows(32), "trainer_class": Both}


@stack.needs_paddlenlp_3
@pytest.mark.parametrize("setting", [{"micro_batch_size": 2}, {"recompute_layers": 2}], ids=str)
def test_upstreams_layers_run_again_with_the_settings_that_they_had(isolated, tmp_path, setting):
    found, expected, _ = isolated(both_ways, tmp_path, with_and_without_lora, **setting)
    assert cases.distance(found, expected) < 1e-5


MASKS = {}


def masking_at_random(kind):
    MASKS["generator"] = np.random.default_rng(0)

    def collate(rows):
        batch = models.collate(rows)
        is_masked = MASKS["generator"].random(batch["labels"].shape) < 0.5
        return batch | {"labels": np.where(is_masked, -100, batch["labels"])}

    extras = {"data_collator": collate}
    return {"model": models.llama(), "rows": models.causal_rows(32), "trainer_class": kind, "extras": extras}


def test_a_budget_does_not_call_the_collator(isolated, tmp_path):
    found, expected, said = isolated(both_ways, tmp_path, masking_at_random, memory_budget="90%")
    np.testing.assert_array_equal(found, expected)
    assert any("Forecast:" in line for line in said)


def keep_an_average(output_dir, capacity, **arguments):
    average = np.zeros(300_000, "float32")

    def case(kind):
        class Averaging(kind):
            def compute_loss(self, model, inputs):
                loss, hidden = model(**inputs)
                average[:] = 0.9 * average + 0.1 * float(hidden.mean())
                return loss * float(1 + average[-1])

        lengths = [16, 16, 512, 16]
        rows = [row for seed, each in enumerate(lengths) for row in models.classification_rows(8, each, seed=seed).rows]
        model = Classifier([jobs.Block() for _ in range(12)])
        return classifying(Averaging, model) | {"rows": models.Rows(rows)}

    set_device_capacity(capacity * MIB)
    return update(output_dir, case, **arguments), average


def test_a_batch_that_is_too_large_leaves_a_large_array_as_a_roomy_device_does(on_device, tmp_path):
    with pytest.raises((MemoryError, OSError)):
        on_device(keep_an_average, tmp_path, 16)
    found = on_device(keep_an_average, tmp_path, 16, auto_micro_batch=True)
    for pair in zip(found, on_device(keep_an_average, tmp_path, 1000), strict=True):
        np.testing.assert_array_equal(*pair)


def slicing(kind):
    return {"model": jobs.Own(), "rows": models.causal_rows(32, 20), "trainer_class": kind}


def test_a_budget_that_is_far_too_large_is_never_refused(isolated, tmp_path):
    found, expected, _ = isolated(both_ways, tmp_path, slicing, memory_budget="3GiB")
    np.testing.assert_array_equal(found, expected)


class FusedLinear(paddle.autograd.PyLayer):
    """As upstream's fused linear does, it saves its weight and adds to the weight's gradient by itself."""

    @staticmethod
    def forward(ctx, values, weight):
        ctx.save_for_backward(values, weight)
        return values @ weight

    @staticmethod
    def backward(ctx, gradient):
        values, weight = ctx.saved_tensor()
        own = values.flatten(0, -2).T @ gradient.flatten(0, -2)
        if not hasattr(weight, "main_grad"):
            return gradient @ weight.T, None if weight.stop_gradient else own
        weight.main_grad = own if weight.main_grad is None else weight.main_grad + own
        return gradient @ weight.T, None


def main_gradients(output_dir, **arguments):
    """The fused function is made to pass for Paddle's own, as the real one is."""
    scope = {"__name__": "paddle.incubate.fused", "FusedLinear": FusedLinear}
    exec("def forward(self, values): return FusedLinear.apply(values, self.weight)", scope)
    nn.Linear.forward = scope["forward"]
    model, seen, said = models.llama(), [], cases.messages(logging.INFO)
    weights = [layer.weight for layer in model.sublayers() if isinstance(layer, nn.Linear)]
    for weight in weights:
        weight.main_grad = None

    def note(*_, **__):
        seen.append(cases.flat(weight.main_grad for weight in weights))

    case = {"model": model, "rows": models.causal_rows(8), "callbacks": [callback(on_optimizer_begin=note)]}
    cases.build(output_dir, case, max_steps=1, max_grad_norm=0, **arguments).train()
    return seen[0], said


@stack.needs_paddlenlp_3
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"micro_batch_size": 2}, "the loss is upstream's own"),
        ({"memory_budget": "90%"}, "Forecast:"),
        ({"recompute_layers": 2}, "parameters"),
    ],
    ids=str,
)
def test_no_probe_or_replay_adds_to_a_gradient_through_a_fused_linear(isolated, tmp_path, setting, words):
    found, said = isolated(main_gradients, tmp_path, **setting)
    assert cases.distance(found, isolated(main_gradients, tmp_path)[0]) < 1e-5
    assert any(words in line for line in said)


def quick_lora(kind):
    peft = stack.upstream("peft")
    config = peft.LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=4, lora_alpha=8, use_quick_lora=True)
    model = peft.LoRAModel(models.llama(), config)
    model.mark_only_lora_as_trainable()
    return {"model": model, "rows": models.causal_rows(32), "trainer_class": kind}


@stack.needs_paddlenlp_3
def test_upstreams_quick_lora_is_recomputed(isolated, tmp_path):
    found, expected, _ = isolated(both_ways, tmp_path, quick_lora, recompute_layers=2)
    assert np.abs(expected).max() > 0
    np.testing.assert_array_equal(found, expected)
