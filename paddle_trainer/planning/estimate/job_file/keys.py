"""Every key of `paddleformers-cli train` in PaddleFormers 1.2, by what it does to memory, with its default."""

from typing import Any

# These make the job.
MODELLED: dict[str, Any] = {
    "model_name_or_path": None,
    "download_hub": None,
    "continue_training": True,
    "device": "gpu",
    "stage": "SFT",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "max_seq_len": 4096,
    "packing": False,
    "padding_free": False,
    "compute_type": "bf16",
    "fp16_opt_level": "O1",
    "amp_master_grad": True,
    "_attn_implementation": "flashmask",
    "use_attn_mask_startend_row_indices": True,
    "fine_tuning": "LoRA",
    "lora_rank": 8,
    "lora_path": None,
    "freeze_config": "",
    "loss_type": "sigmoid",
    "reference_free": False,
    "recompute_granularity": None,
    "recompute_method": None,
    "recompute_num_layers": None,
    "tensorwise_offload_optimizer": False,
    "sharding": "stage1",
    "sharding_parallel_size": -1,
    "split_param": True,
    "tensor_model_parallel_size": -1,
    "sequence_parallel": False,
    "pipeline_model_parallel_size": -1,
    "use_expert_parallel": False,
    "expert_model_parallel_size": -1,
    "num_nextn_predict_layers": 0,
    "pre_alloc_memory": 0,
    "do_eval": False,
    "evaluation_strategy": "no",
    "per_device_eval_batch_size": 8,
}
# The command works these out from `compute_type` and `fine_tuning`, whatever the file says.
OVERWRITTEN: dict[str, Any] = {"bf16": False, "fp16": False, "weight_quantize_algo": None, "lora": False}
# It copies these to the model's config,
OF_THE_MODEL: dict[str, Any] = {
    "tensor_parallel_output": True,
    "apply_rope_fusion": False,
    "moe_expert_fusion": False,  # fused experts are not quantized
    "use_fast_layer_norm": False,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
# and these too, where the file has them.
OF_THE_SHAPE: dict[str, Any] = {
    "num_hidden_layers": None,
    "num_key_value_heads": None,
    "intermediate_size": None,
    "n_routed_experts": None,
    "num_experts_per_tok": None,
    "use_qk_norm": None,
    "tie_word_embeddings": None,
}
# Away from its default, each of these saves memory in a way that is not modelled. The answer is then an upper bound.
SAVING: dict[str, Any] = {
    "use_fused_linear_cross_entropy": False,
    "use_fused_head_and_loss_fn": False,
    "use_filtered_label_loss": False,
    "loss_subbatch_sequence_length": -1,
    "fuse_swiglu": False,
    "fp32_residual_connection": True,
    "recompute_modules": None,
    "recompute_mtp_granularity": None,
    "release_grads": False,
    "sd_release_grads": False,
    "pp_release_grads": False,
    "offload_queue": False,
    "freeze_training": False,
    "train_mtp_only": False,
    "moe_expert_fusion": False,
    "moe_expert_capacity_factor": 0.0,
    "moe_subbatch_token_num_before_dispatch": 0,
    "moe_subbatch_token_num_after_dispatch": None,
    "using_sonic_moe": False,
}
# And each of these may need more, so there is no answer.
REFUSED: dict[str, Any] = {
    "optim": "adamw",
    "fp8": None,
    "use_fp8": False,
    "amp_custom_black_list": None,
    "amp_custom_white_list": None,
    "high_precision_rope": False,
    "use_cache": False,
    "past_index": -1,
    "to_static": False,
    "enable_auto_parallel": False,
    "use_intermediate_api": False,
    "sep_parallel_size": -1,
    "context_parallel_size": -1,
    "expert_tensor_model_parallel_size": -1,
    "virtual_pipeline_model_parallel_size": 1,
    "use_dualpipev": False,
    "num_empty_layers_add_in_head": 0,
    "num_empty_layers_add_in_tail": 0,
    "no_recompute_layers": None,
    "flatten_param_grads": False,
    "fuse_optimizer_states": False,
    "enable_zero_cost_checkpoint": False,
    "moe_pad_expert_input_to_capacity": False,
    "mtp_num_layers": 0,
    "mtp_distillation_loss": False,
    "make_offline_data": False,
    # The sizes that a config derives from these two have been worked out before they are copied.
    "hidden_size": None,
    "num_attention_heads": None,
    "multi_latent_attention": False,
    "gated_linear_unit": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "softmax_type": "vanilla",
}
DEFAULTS = MODELLED | OVERWRITTEN | OF_THE_MODEL | OF_THE_SHAPE | SAVING | REFUSED

FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
# The names of earlier releases, which many files and examples still have. `recompute: true` became FULL_RECOMPUTE.
RENAMED = {
    "attn_impl": "_attn_implementation",
    "sharding_degree": "sharding_parallel_size",
    "sharding_parallel_degree": "sharding_parallel_size",
    "tensor_parallel_degree": "tensor_model_parallel_size",
    "pipeline_parallel_degree": "pipeline_model_parallel_size",
    "expert_parallel_degree": "expert_model_parallel_size",
    "sep_parallel_degree": "sep_parallel_size",
    "context_parallel_degree": "context_parallel_size",
    "virtual_pp_degree": "virtual_pipeline_model_parallel_size",
    "use_sparse_head_and_loss_fn": "use_filtered_label_loss",
    "moe_grouped_gemm": "moe_expert_fusion",
}
# And those that have no successor. The job is what it will be without them.
RETIRED = ("tp_delay_scale_loss", "fuse_attention_qkv", "fuse_attention_ffn", "fuse_rms_norm", "fuse_linear")

# The rest leave a step's tensors as they are, or count only beside a key above.
# no message: the names of keys
_IDLE = """
adam_beta1 adam_beta2 adam_epsilon adaptive_max_imgtoken_option adaptive_max_imgtoken_rate aoa_config
auto_parallel_resume_form_hybrid_parallel auto_parallel_sync_shared_params autotuner_benchmark balanced_image_preprocess
batch_p2p_comm best_unbalanced_scheduler beta bf16_full_eval binpacking bos_token_id buffer_size chat_template
ckpt_quant_stage clear_every_step_cache convert_from_hf copy_custom_file_list corpus_name
count_trained_tokens cp_balance_mode cp_comm_type custom_register_path data_cache data_impl data_parallel_config
dataloader_drop_last dataloader_num_workers dataloader_shuffle dataset_batch_size dataset_kwargs dataset_num_proc
dataset_output_dir dataset_text_field dataset_type ddp_find_unused_parameters decay_function decay_steps
deterministic_mode disable_tqdm distributed_dataloader do_export do_predict do_train dp_allreduce_avg_in_gradinent_scale
dp_comm_overlap dpop_lambda drop_untrainble_sample dsa_indexer_loss_coeff embedding_init_method
embedding_init_method_std enable_linear_fused_grad_add enable_mtp_magic_send enable_thinking encode_one_turn
eos_token_id ernie_model_config estimation_output_file eval_accumulation_steps eval_dataset_path eval_dataset_prob
eval_dataset_type eval_iters eval_steps eval_with_do_generation experimental_dataflow fa_version factor
flash_device_save_steps flex_ckpt_comm_method force_reshard_pp forward_backward_overlap_scheduler fp16_full_eval
fp8_wgrad frequency_penalty fuse_gate_detach_matmul fuse_sequence_parallel_allreduce fuse_softmax_mask gc_interval
global_batch_size global_logging_interval gradient_sync_after_accumulate greater_is_better greedy_intokens
hybrid_parallel_expert_grad_scale hybrid_parallel_topo_order ignore_data_skip ignore_eos_token ignore_load_lr_and_optim
ignore_save_lr_and_optim im_prefix_length image_dtype image_token_len init_method input_dir
internal_medicine_monitor_interval internal_medicine_monitors label_names label_smoothing lazy_data_processing
learning_rate load_args_from_api load_best_model_at_end load_checkpoint_format load_from_hf load_sharded_model
load_sharded_model_remap_parameter_name load_via_cpu local_rank log_global_grad_norm log_on_each_node logging_dir
logging_first_step logging_steps logging_strategy lora_alpha lora_plus_scale loss_subbatch_seqlen lr_end lr_scheduler
lr_scheduler_type max_estimate_samples max_evaluate_steps max_grad_norm max_new_tokens max_pixels
max_position_embeddings max_prompt_len max_steps merge_with_qdq_base_model metric_for_best_model metrics_output_path
min_lr min_pixels min_tokens minimum_eval_times mix_strategy model_with_dpo_criterion moe_deep_gemm moe_deepep_num_sms
moe_dequant_input moe_dropout_prob moe_ep_barrier moe_gate moe_gate_lr_ratio moe_group moe_group_experts
moe_multimodal_dispatch_use_allgather moe_orthogonal_loss_lambda moe_router_bias_update_rate
moe_router_force_load_balancing moe_router_fusion moe_router_load_balancing_type moe_shared_expert_overlap
moe_token_dispatcher_type moe_token_drop_policy moe_use_aux_free moe_use_fusion_node moe_use_hard_gate
moe_with_send_router_loss mp_async_allreduce mp_fused_linear_param_grad_add mp_skip_c_identity mtp_attention_flexible
muon_exclude_patterns muon_extra_scale_factor muon_ffn_split muon_momentum muon_ns_coeff_type muon_ns_coeffs
muon_ns_steps muon_qkv_update_mode muon_version nccl_comm_group_config neftune neftune_noise_alpha
new_special_tokens_path no_cuda no_rope_freq non_batch_p2p_comm normalize_logps num_consecutive num_cycles num_of_gpus
num_samples_each_epoch num_train_epochs offload_fp8_expert_master_weight offset_alpha one_sample_in_one_seq
online_merge_ema optim_shard_num ordered_save_group_size output_dir output_layer_init_method output_signal_dir overlap
overlap_p2p_comm overwrite_output_dir p2p_cache_shape packed_idx_cache_dir packing_interval pad_token_id
partial_send_recv pdc_download_ckpt pdc_download_timeout pipeline_parallel_config power pp_delay_scale_loss pp_need_data
pp_need_data_degree pp_seg_method pp_sharding_comm_overlap pp_sync_moment pp_sync_param prediction_loss_only
pref_loss_ratio prefetch_factor presence_penalty processor_use_fast profile profile_step_end profile_step_start
prompt_dir random_shuffle recompute_mtp_method recompute_mtp_modules recompute_use_reentrant ref_model_update_steps
remove_unused_columns render_timestamp reorder_pipeline_priority repetition_penalty replace_with_c_embedding
replace_with_parallel_cross_entropy replicate_saved_into_local report_to resume_from_checkpoint
resume_from_huggingface_ckpt rope_3d router_aux_loss_coef router_z_loss_coef rslora rslora_plus run_name same_data
save_checkpoint_format save_hf_memory_growth_threshold save_hf_steps save_hf_total_limit save_last_step
save_on_each_node save_rng_states save_sharded_model save_sharding_stage1_model_include_freeze_params save_steps
save_strategy save_to_hf save_tokenizer save_total_limit scale_loss sd_sharding_comm_overlap sd_shardingv1_comm_overlap
seed send_recv_overlap sequence_parallel_config serialize_output sft_loss_ratio sft_shift_by_one sharded_model_from_ema
sharding_comm_buffer_size_MB sharding_comm_group_call_opt sharding_offload_opt_buffersize_GB sharding_parallel_config
sharding_parallel_mesh_dimension share_folder shuffle_consecutive simpo_gamma skip_data_intervals skip_memory_metrics
skip_profile_timer skip_warmup softmax_scale sp_allreduce_avg_in_gradinent_scale sp_async_reduce_scatter
spatial_conv_size split split_backward split_inputs_sequence_dim split_multi_turn split_norm_comm
stage1_allgather_overlap stage1_broadcast_overlap stage1_overlap stage1_reduce_avg stage1_tensor_fusion stage2_overlap
stream stream_options sync_grad temperature template template_backend tensor_fusion tensor_parallel_config timer
token_balance_loss tokenizer tokenizer_name tokenizer_name_or_path top_p tp_async_allreduce tp_sync_moment tp_sync_param
train_dataset_path train_dataset_prob train_dataset_type truncate_packing truncation_strategy unified_checkpoint
unified_checkpoint_config use_async_save use_global_causal_attn use_lowprecision_moment use_mem_eff_attn use_moe
use_ortho_loss_callback use_pic_id use_recompute_mtp use_sparse_flash_attn use_template use_unified_moe
variable_resolution variable_seq_lengths video_fps video_frames_sample video_max_frames video_max_pixels
video_min_frames video_min_pixels video_target_frames vision_config wandb_api_key wandb_http_proxy warmup_only_rank0
warmup_ratio warmup_steps weight_decay zcc_ema_interval zcc_ema_loss_threshold zcc_pipeline_hooks_capacity_usage
zcc_save_ema_coef zcc_workers_num
"""
IDLE = frozenset(_IDLE.split())
