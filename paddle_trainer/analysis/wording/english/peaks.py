"""High peaks, and the settings and changes of code that lower them."""

from paddle_trainer.language import Template

SENTENCES: dict[str, Template] = {
    "setting": "{name}={value}",
    "setting.of_loader": "{name}={value} in the DataLoader",
    "setting.of_run": "paddle-trainer run --memory-budget {value}",
    "setting.batch_size": "A batch size of {value}",
    "setting.size": "A height and width of {value}",
    "setting.input_side": "A longer side of at most {value} pixels",
    "setting.onednn": "config.disable_mkldnn()",
    "setting.flag": "{name} {value}",
    "setting.override": "-o {name}={value}",
    "setting.yaml": "{name}: {value}",
    "setting.in_yaml": "`{name}: {value}`",
    "keys": "{keys:spaces}",
    "keys.after_o": "-o {keys:spaces}",
    "keys.in_config": "{keys:and} in the config",
    "keys.in_environment": "{keys:spaces} in the environment",
    "keys.of_paddleocr": "PaddleOCR({keys:arguments})",
    "keys.of_paddleclas": "PaddleClas({keys:arguments})",
    "keys.of_paddlex": "{keys:arguments} in predict(), or in the pipeline's config,",
    "keys.of_text_detector": "{keys:arguments} for a text detector, or else images scaled down to that,",
    "settings": "{first} with {rest:and}",
    "saving": " and saves {size:bytes}",
    "also_set": "Add {settings}.",
    "dominant_part": "The largest part of the peak is {part:part}: {size:bytes}, {share:.0%}.",
    "near_limit.device": "Tensors reached {size:bytes}, leaving {room}.",
    "near_limit.host": "Resident memory reached {size:bytes}, leaving {room}.",
    "near_limit.taken": "Another {size:bytes} counted against it.",
    "fragmentation": "The allocator reserved {reserved:bytes} for at most {tensors:bytes} of tensors.",
    "fragmentation.retries": (
        "It ran short, released its cache and retried at least 1 time.",
        "It ran short, released its cache and retried at least {count:,} times.",
    ),
    "predictions": (
        "Predictions pile up in {memory:memory} during {stage:stage}: {size:bytes} for {samples}, and {peak:bytes} at "
        "the peak, or more if later samples are longer."
    ),
    "predictions.samples": ("1 sample", "{count:,} samples"),
    "predictions.samples_so_far": ("1 sample so far", "{count:,} samples so far"),
    "predictions.do_not_fit": "That does not fit: there is {room}.",
    "predictions.moved": "eval_accumulation_steps only moves them there.",
    "idle.recompute": "{switch} did nothing: backward ran no layer again.",
    "idle.micro_batch_size": (
        "micro_batch_size did nothing: a batch has only 1 sample.",
        "micro_batch_size did nothing: a batch has only {count:,} samples.",
    ),
    "idle.use_flash_attention": (
        "use_flash_attention did nothing: a CPU has no such kernel, and keeps the attention scores."
    ),
    "imbalance": "Rank {rank} peaked at {peak:bytes}{batch}, and the others at {usual:bytes}.",
    "imbalance.part": "It differs most in {part:part}: {size:bytes} more.",
}

ADVICE: dict[str, Template] = {
    "accumulate": "{settings} keeps the samples of a step{saving}.",
    "evaluate_fewer": "{settings} evaluates fewer samples at a time.",
    "fewer_workers": "{settings} makes fewer copies of the data.",
    "fitting_batch": "{settings} should fit, with room to spare.",
    "fitting_batch.accumulate": (
        "{settings} should fit, with room to spare. Call the optimizer only after several batches, and a step keeps "
        "its samples."
    ),
    "fitting_size": "{settings} should let evaluation fit. It changes what the model sees, and so the metrics.",
    "halve_batch": "{settings} halves the activations.",
    "halve_batch.accumulate": (
        "{settings} halves the activations. Call the optimizer after every second batch, and a step keeps its samples."
    ),
    "least_batch": "{settings} is the smallest batch, and even that may not fit.",
    "least_batch.same_size": "{settings} alone changes no metric, but may not fit.",
    "least_memory": "{settings} needs the least memory.",
    "load_less": "{settings} loads less at a time.",
    "more_workers": "{settings} shortens the wait, if the collator returns numpy arrays.",
    "more_workers.in_toolkit": "{settings} shortens the wait.",
    "more_workers.in_yaml": "{settings} shortens the wait. Leave out dataset_num_proc, which cannot go with it.",
    "more_workers.on_rank": "{settings} loads more at once.",
    "no_workers": "{settings} loads in the main process, where a fault shows its traceback.",
    "predictions_to_host": "{settings} moves them to host memory instead.",
    "recover": "{settings} makes room as memory fills up.",
    "release_gradients": "{settings} frees the gradients between steps{saving}.",
    "resume": "{settings} in the call of train() goes on from there.",
    "save_less": "{settings} saves only the weights, so a resumed run loses its moments.",
    "shard": "{settings} splits the optimizer's state.",
    "what_fitted": "{settings} starts from what fitted, without the attempts that failed.",
    "works_here": "{settings} does work on this model.",
    # For a program that has a setting where others need a change of code
    "cap_length": "{settings} shortens the rows. SFT then cuts off a longer sample's start, and DPO may skip it.",
    "complete_recompute": "It also needs {settings}.",
    "fleets_checkpointing.by_setting": "Set {settings} to turn on PaddleFleet's gradient checkpointing.",
    "flash_attention.by_setting": "Set {settings} to keep no attention scores, on Ampere or later.",
    "half_precision.by_setting": "Set {settings} to halve the weights.",
    "lora.by_setting": "{settings} does without most of the gradients and the optimizer's state.",
    "pack": "{settings} fills each row up to max_seq_len. A step then has more samples, and needs room for full rows.",
    "pad_nothing": "{settings} joins a batch's samples into one row, with no padding.",
    "weights_only.by_setting": "Resume with more memory, or with {settings} to start afresh from its weights alone.",
    # Before ours are accepted
    "our_arguments": "First import TrainingArguments from paddle_trainer, or mix TracingArguments into your own.",
    "our_arguments.formers": (
        "First import TrainingArguments from paddle_trainer.formers, or mix TracingArguments into your own."
    ),
    "one_option_list": "If the command has -o already, add to that list: a second -o replaces the first.",
    "paddlex_config": (
        "That is the toolkit's config, not PaddleX's: edit a copy of config.yaml from the output folder, and name it "
        "in Train.basic_config_path, or in Evaluate.basic_config_path."
    ),
    "report_to_toolkit": (
        "If that code is your own addition, look there. Otherwise send this trace to the toolkit's maintainers."
    ),
    # Changes of code, for the peak
    "drop": "Leave it out.",
    "fleets_checkpointing": (
        "To turn on PaddleFleet's gradient checkpointing, build the model from a config with "
        'recompute_granularity="full", recompute_method="uniform" and recompute_num_layers=1.'
    ),
    "flash_attention": (
        "use_flash_attention=True in the model's configuration keeps no attention scores, on Ampere or later."
    ),
    "flash_attention.formers": (
        '_attn_implementation="sdpa" in the configuration of the model keeps no attention scores, on Ampere or later.'
    ),
    "freeze": "Layers with trainable=False need no gradients and no optimizer state.",
    "half_precision": 'Loading the model with dtype="{dtype}" halves it.',
    "less_state": "Momentum keeps half of Adam's state, and SGD none.",
    "load_apart": (
        "The checkpoint's tensors are held beside the model's. For the best one, leave out load_best_model_at_end, "
        "and load it in a new process."
    ),
    "load_apart.in_yaml": (
        "The checkpoint's tensors are held beside the model's. `load_best_model_at_end: false` leaves the best one on "
        "disk."
    ),
    "lora": "LoRA, or freezing layers, does without most of the gradients and the optimizer's state.",
    "more_memory": "Give the job more memory, or keep less data in the process.",
    "more_memory.alone": "Give the job more memory.",
    "more_memory.to_save": "Saving copies the weights and the optimizer's state to the host: give the job more memory.",
    "no_grad": "Evaluate under `with paddle.no_grad():`, so that no activations are kept.",
    "no_grad.callback": "If {callback} runs the model, do so under paddle.no_grad(), and on fewer samples at a time.",
    "no_grad.any_callback": (
        "If the callback runs the model, do so under paddle.no_grad(), and on fewer samples at a time."
    ),
    "not_the_weights": (
        "The weights are a small part of it. Look at what that line makes, such as a large input, and at what was "
        "loaded before."
    ),
    "pad_to_multiple": "pad_to_multiple_of={length} in the collator leaves two lengths, so that blocks are used again.",
    "recompute": "Calling each {block} through paddle.distributed.fleet.utils.recompute trades time for them.",
    "run_under_budget": "Put {settings} before the same command. It offloads what does not fit, and changes no result.",
    "run_under_budget.to_keep_batch": (
        "To keep the batch instead, put {settings} before the same command. It offloads what does not fit, and changes "
        "no result."
    ),
    "reduce_logits": (
        "Give the Trainer a preprocess_logits_for_metrics that keeps only what compute_metrics needs, such as "
        "lambda logits, labels: logits.argmax(-1)."
    ),
    "shorten_rows": "No setting would save much more, so shorten the longest samples.",
    "shorten_rows.in_yaml": "Lower max_seq_len.",
    "shorten_rows.outlier": "Truncate or drop the longest samples.",
    "shorten_rows.on_rank": "Cap the samples' length, or spread long samples over the ranks.",
    "smaller_inputs": "Smaller inputs need fewer activations.",
    "smaller_model": "Little but the model itself is left: only a smaller or quantized one needs less.",
    "smaller_model.in_toolkit": "It is the weights: choose the config of a smaller model.",
    "smaller_model.in_yaml": "It is the weights: name a smaller model in model_name_or_path, or split it over GPUs.",
    "smaller_model.weights": "It is the weights: build them in half precision, or split them over GPUs.",
    "weights_only": (
        "Resume with more memory, or load only the checkpoint's weights into the model and start a fresh run."
    ),
}
