"""Says what is assumed or left out for DPO, quantized weights and the layouts."""

from collections.abc import Iterator

from paddle_trainer.language import joined, tr
from paddle_trainer.planning.estimate.job import Job
from paddle_trainer.planning.estimate.parts.linear import stacks_experts
from paddle_trainer.planning.estimate.quantization import IN_BLOCKS


def notes_on_modes(job: Job) -> Iterator[str]:
    if job.dpo:
        row = tr("In DPO a prompt and both its answers share one row of that length.")
        yield joined([row, _reference(job)], "sentences")
    if job.quantization:
        yield from _notes_on_quantization(job)
    if job.lora and job.experts and job.by_parts and not job.lora_targets:
        yield _adapted_experts(job)
    if job.fused_loss:
        yield tr(
            "The tensors of the fused head and loss are calculated, for {tokens:,} tokens at a time.",
            tokens=job.fused_loss,
        )
    yield from _notes_on_the_layout(job)


def _reference(job: Job) -> str:
    if job.has_reference_model:
        return tr("The parameters include the reference model's, which sharding leaves whole.")
    if job.has_reference:
        return tr("The reference is the model without its adapters, so it takes no memory.")
    return tr("There is no reference model.")


def _adapted_experts(job: Job) -> str:
    if job.code.adapts_experts:
        return tr("LoRA adapts every expert, as upstream's does in this family.")
    return tr("LoRA adapts no expert, as upstream's does in this family.")


def _notes_on_quantization(job: Job) -> Iterator[str]:
    whole = tr("The embeddings, the head and the norms are not quantized.")
    if job.experts and stacks_experts(job):
        whole = tr(
            "The experts, which are no linear layers here, the embeddings, the head and the norms are not quantized."
        )
    yield joined([whole, tr("The quantized kernels' tensors are calculated, and loading is left out.")], "sentences")
    if job.library == "paddlenlp" and job.quantization in IN_BLOCKS and not job.recompute:
        yield tr(
            "PaddleNLP keeps each dequantized weight for backward, among the activations, unless it is recomputed."
        )


def _notes_on_the_layout(job: Job) -> Iterator[str]:
    if job.expert_ranks > 1:
        yield (
            tr(
                "Each GPU has {own_experts} of a layer's {experts} experts. Tokens are exchanged by all-to-all. "
                "DeepEP, upstream's default, has buffers of its own that are not counted.",
                own_experts=job.experts // job.expert_ranks,
                experts=job.experts,
            )
        )
    elif job.expert_parallel > 1:
        yield tr("Expert parallel changes nothing in a model without experts.")
    if job.sharding == "stage3" and job.lora:
        yield tr("Sharding stage3 saves nothing on frozen weights: backward gathers them, and they stay whole.")
    if job.pipeline_parallel > 1 and job.config.depth % job.pipeline_parallel:
        yield tr('The layers do not divide among the stages, and are shared out as by upstream\'s "uniform" method.')
