# LoRA on SmolLM2-135M with PaddleFormers' command. It runs on a CPU. From the repository's root:
#
#   python examples/prepare_formers_job.py
#   paddle-trainer estimate examples/formers_job.yaml --budget 24GB
#   CUDA_VISIBLE_DEVICES=0 paddle-trainer run paddleformers-cli train examples/formers_job.yaml
#   paddle-trainer summary output/chat/run

stage: SFT
fine_tuning: lora
lora_rank: 8
model_name_or_path: ./output/chat/model
output_dir: ./output/chat/run

train_dataset_type: messages
train_dataset_path: ./output/chat/train.jsonl
train_dataset_prob: "1.0"
eval_dataset_type: messages
eval_dataset_path: ./output/chat/eval.jsonl  # The command asks for one, even if it does not evaluate.
eval_dataset_prob: "1.0"
template: default
max_seq_len: 128
packing: true

do_train: true
max_steps: 10
per_device_train_batch_size: 2
gradient_accumulation_steps: 1
learning_rate: 1.0e-3
logging_steps: 1
disable_tqdm: true
report_to: none
save_strategy: steps
save_steps: 5

# For a CPU. On a GPU, replace these six lines with `fp16_opt_level: O2`.
device: cpu
compute_type: float32
fp16_opt_level: O1
amp_master_grad: false
_attn_implementation: eager
use_attn_mask_startend_row_indices: false

# Ours. The command accepts it only under `paddle-trainer run`.
memory_budget: 90%
