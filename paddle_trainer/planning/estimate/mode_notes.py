"""Says what is assumed or left out for DPO, quantized weights and the layouts."""

from collections.abc import Iterator

from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.linear import stacks_experts
from paddle_trainer.planning.estimate.quantization import IN_BLOCKS


def notes_on_modes(job: Job) -> Iterator[str]:
    if job.dpo:
        yield f"In DPO a prompt and both its answers share one row of that length. {_reference(job)}"
    if job.quantization:
        yield from _notes_on_quantization(job)
    if job.lora and job.experts and job.by_parts and not job.lora_targets:
        adapts_experts = job.code.adapts_experts
        yield f"LoRA adapts {'every' if adapts_experts else 'no'} expert, as upstream's does in this family."
    if job.fused_loss:
        yield f"The tensors of the fused head and loss are calculated, for {job.fused_loss:,} tokens at a time."
    yield from _notes_on_the_layout(job)


def _reference(job: Job) -> str:
    if job.has_reference_model:
        return "The parameters include the reference model's, which sharding leaves whole."
    if job.has_reference:
        return "The reference is the model without its adapters, so it takes no memory."
    return "There is no reference model."


def _notes_on_quantization(job: Job) -> Iterator[str]:
    whole = "The embeddings, the head and the norms"
    if job.experts and stacks_experts(job):
        whole = "The experts, which are no linear layers here, the embeddings, the head and the norms"
    yield f"{whole} are not quantized. The quantized kernels' tensors are calculated, and loading is left out."
    if job.library == "paddlenlp" and job.quantization in IN_BLOCKS and not job.recompute:
        yield "PaddleNLP keeps each dequantized weight for backward, among the activations, unless it is recomputed."


def _notes_on_the_layout(job: Job) -> Iterator[str]:
    if job.expert_ranks > 1:
        yield (
            f"Each GPU has {job.experts // job.expert_ranks} of a layer's {job.experts} experts. Tokens are exchanged "
            "by all-to-all. DeepEP, upstream's default, has buffers of its own that are not counted."
        )
    elif job.expert_parallel > 1:
        yield "Expert parallel changes nothing in a model without experts."
    if job.sharding == "stage3" and job.lora:
        yield "Sharding stage3 saves nothing on frozen weights: backward gathers them, and they stay whole."
    if job.pipeline_parallel > 1 and job.config.depth % job.pipeline_parallel:
        yield 'The layers do not divide among the stages, and are shared out as by upstream\'s "uniform" method.'
