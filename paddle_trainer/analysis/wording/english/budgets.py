"""What a budget, and the recovery from an OOM, say would help. PaddleFormers' command gets a key's `.in_yaml` form."""

from paddle_trainer.language import Template

SENTENCES: dict[str, Template] = {
    "refusal.of_lever": "{setting} does not work on this job. The error in the job's log says why.",
    "budget.without_evaluation": (
        "Without evaluation, {size} would do. If predictions are the cause, shrink them with "
        "preprocess_logits_for_metrics, or set eval_accumulation_steps."
    ),
    "budget.without_evaluation.in_yaml": (
        'Without evaluation, {size} would do: set `do_eval: false` and `evaluation_strategy: "no"`.'
    ),
    "budget.shorter": "shorter samples, of at most {length} tokens, fit",
    "budget.shorter.in_yaml": (
        "`max_seq_len: {length}` fits, with `truncation_strategy: left` for SFT to cut longer samples, not skip them"
    ),
    "budget.shorter_row": "shorter samples, of at most {length} tokens in all, fit",
    "budget.offload_state": "offload_optimizer_state=True frees {size:bytes}",
    "budget.offload_state.in_yaml": "`offload_optimizer_state: true` frees {size:bytes}",
    "budget.lora": "LoRA or frozen layers free up to {size:bytes} of {what}",
    "budget.lora.in_yaml": "`fine_tuning: lora` frees up to {size:bytes} of {what}",
    "budget.gradients": "gradients",
    "budget.gradients_and_state": "gradients and optimizer state",
    "budget.shard": 'sharding="stage1" over {cards} GPUs frees up to {size:bytes} of optimizer state on each',
    "budget.shard.in_yaml": (
        "`sharding: stage1` over {cards} GPUs, in 16 bits with `amp_master_grad: true`, frees up to {size:bytes} of "
        "optimizer state on each"
    ),
    "budget.half": '16-bit weights (bf16=True, fp16_opt_level="O2") shrink the weights, gradients and activations',
    "budget.half.in_yaml": (
        "`compute_type: bf16` with `fp16_opt_level: O2` shrinks the weights, gradients and activations"
    ),
    "needs_less.training": "Shorter samples, 16-bit weights, LoRA or sharding would need less.",
    "needs_less.training.in_yaml": (
        "A lower max_seq_len would need less. So would `fine_tuning: lora`, `sharding: stage1` over several GPUs, or "
        "`compute_type: bf16` with `fp16_opt_level: O2`, if the job lacks them."
    ),
    "needs_less.evaluation": (
        "What is left are the weights, the predictions so far and one operator's own tensors. Shorter samples, "
        "preprocess_logits_for_metrics or eval_accumulation_steps would need less."
    ),
    "needs_less.evaluation.in_yaml": (
        "What is left are the weights and one operator's own tensors. A lower max_seq_len would need less."
    ),
    "needs_less.state": "Train fewer weights, with LoRA or frozen layers, use 16-bit weights, or shard over more GPUs.",
    "needs_less.state.in_yaml": (
        "Set what the job lacks of `fine_tuning: lora`, `compute_type: bf16` with `fp16_opt_level: O2`, and "
        "`sharding: stage2` over several GPUs."
    ),
}

ADVICE: dict[str, Template] = {}
