"""Puts upstream's own quantized and expert-parallel layers into its Llama, to train on the test device.

Their GPU kernels are not installed. Those that take their place give results of the same size and type.
"""

import sys
from types import SimpleNamespace

import numpy as np
import paddle

from tests.support import stack


def _without_quantized_kernels():
    def dequant_blockwise(weight, *_, **__):  # PaddleSlim's gives float32, with two elements for each byte
        return paddle.full([2 * weight.shape[0], 1], 0.01, "float32")

    def weight_dequantize(x, scale, **_):
        return paddle.full([x.shape[1], scale.shape[0]], 0.01, scale.dtype)

    def weight_only_linear(x, weight_scale, **_):
        return paddle.full([*x.shape[:-1], weight_scale.shape[0]], 0.01, x.dtype)

    def dequantize_8bit(scales, *_, **__):
        return paddle.ones(scales.shape, "float32")

    sys.modules["paddleslim_ops"] = SimpleNamespace(dequant_blockwise=dequant_blockwise, quant_blockwise=None)
    sys.modules["paddleslim.lc.quantizers.quant_func"] = SimpleNamespace(
        dequantize_8bit=dequantize_8bit, quantize_8bit=None
    )
    qlora, layers = stack.upstream("quantization.qlora"), stack.upstream("quantization.quantization_linear")
    layers.qlora_weight_linear, layers.qlora_weight_dequantize = (
        qlora.qlora_weight_linear,
        qlora.qlora_weight_dequantize,
    )
    if not stack.FORMERS:  # Without the kernels, its LoRA has left the quantized layers out.
        lora = stack.upstream("peft.lora.lora_model")
        lora.QuantizationLinear = layers.QuantizationLinear
        lora.QuantizationLoRALinear = stack.upstream("peft.lora.lora_quantization_layers").QuantizationLoRALinear
    layers.weight_dequantize, layers.weight_only_linear = weight_dequantize, weight_only_linear


def _after_building_llama(change):
    llama = stack.upstream("transformers").LlamaForCausalLM
    build = llama.__init__

    def build_and_change(model, config):
        build(model, config)
        change(model)

    llama.__init__ = build_and_change


def with_quantized_layers(settings, function, *args):
    """Upstream does this as it loads a checkpoint, and `settings` are for its `QuantizationConfig`."""
    _without_quantized_kernels()
    config = stack.upstream("quantization.quantization_config").QuantizationConfig(**settings)
    make_parameter = paddle.nn.Layer.create_parameter

    def zeros(layer, shape, attr=None, dtype=None, is_bias=False):  # no random initializer gives integers
        return make_parameter(layer, shape, None, dtype, is_bias, paddle.nn.initializer.Constant(0))

    def quantize(model):
        paddle.nn.Layer.create_parameter = zeros
        stack.upstream("quantization.quantization_utils").replace_with_quantization_linear(model, config)
        paddle.nn.Layer.create_parameter = make_parameter

    _after_building_llama(quantize)
    return function(*args)


def _put_rows_by_adding():
    """The gradient of `empty[rows] = values` crashes the test device."""
    put = paddle.Tensor.__setitem__

    def put_or_add(tensor, index, values):
        if isinstance(index, np.ndarray):
            tensor.zero_().index_add_(paddle.to_tensor(index), 0, values)
        else:
            put(tensor, index, values)

    paddle.Tensor.__setitem__ = put_or_add


def with_experts(function, *args, crowded=False):
    """Each MLP becomes PaddleFormers' layer of experts. Tokens take those in turn, or if `crowded` the first ones."""
    deep_ep = SimpleNamespace(fused_combine=NotImplemented, fused_dispatch=NotImplemented)  # all-to-all only imports it
    sys.modules["paddleformers.transformers.fused_a2a"] = deep_ep
    stack.upstream("utils.moe_hybrid_parallel_optimizer").MuonShardingOptimizer = type("NotInPaddle33", (), {})
    factory = stack.upstream("nn.moe_deepep.moe_factory").QuickAccessMoEFactory
    mlp, topk = stack.upstream("nn.mlp").MLP, paddle.topk

    def route(scores, k, *_, **__):
        turns = np.arange(scores.shape[0] * k).reshape([-1, k]) % (k if crowded else scores.shape[-1])
        if crowded:  # but for one token, since the test device cannot send nothing
            turns[0] += k
        return topk(scores, k)[0], paddle.to_tensor(turns)

    def add_experts(model):
        for block in model.model.layers:
            block.mlp = factory.create_from_model_name(model.config, mlp, "softmax", "silu", "greedy", "greedy", False)

    paddle.topk = route
    _put_rows_by_adding()
    _after_building_llama(add_experts)
    return function(*args)
