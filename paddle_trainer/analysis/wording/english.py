"""The English catalogue: every sentence of a finding or of its advice, by key. The package's docstring has the syntax.

A phrase that begins with a space or a comma fills an optional field of a sentence.
"""

from paddle_trainer.levers import LEVERS

Template = str | tuple[str, str]  # the singular and the plural

_PHRASES: dict[str, Template] = {
    "paragraph": "{sentences:spaces}",
    "separator.spaces": " ",
    "separator.commas": ", ",
    "separator.semicolons": "; ",
    "separator.and": " and ",
    "setting": "{name}={value}",
    "setting.of_loader": "{name}={value} in the DataLoader",
    "setting.of_run": "paddle-trainer run --memory-budget {value}",
    "setting.batch_size": "A batch size of {value}",
    "settings": "{first} with {rest:and}",
    "saving": " and saves {size:bytes}",
    "also_set": "Add {settings}.",
    "same_advice": "Follow the advice for {finding}.",
    "place.step": "at step {step:,}, {within}",
    "place.stage": "during {stage:stage}, {within}",
    "place.stage_after_step": "during {stage:stage} after step {step:,}, {within}",
    "place.before_training": "before the first step",
    "place.callback_before_training": "before the first step, in a callback",
    "place.building": "while building or loading the model",
    "place.first_batch": "while loading the first batch",
    "place.resuming": "while loading a checkpoint to resume",
    "place.loading_best": "while loading the best checkpoint, after step {step:,}",
    "phase": "in {phase}",
    "phase.data": "while loading data",
    "phase.forward_backward": "in forward or backward",
    "phase.optimizer": "in the optimizer",
    "phase.other": "between phases",
    "phase.log": "while logging",
    "phase.save": "while saving",
    "phase.callback": "in a callback",
    "stage.eval": "evaluation",
    "stage.test": "prediction",
    "part.optimizer": "optimizer state",
    "part.other": "other tensors that the program holds",
    "memory.device": "device memory",
    "memory.host": "host memory",
    "room": "{free:bytes} free of {limit:bytes} {kind:limit}",
    "limit": "{kind:limit}",
    "limit.device": "device memory",
    "limit.physical": "physical memory",
    "limit.cgroup": "cgroup limit",
    "limit.rlimit_as": "address space (ulimit -v)",
    "limit.rlimit_data": "data limit (ulimit -d)",
    "in_line": " in {line:frame}",
    "then_in_line": ", in {line:frame}",
    "with_batch": ", with a batch of {shape:shape}",
    "logits": "The logits, {shape:shape} x {words:,}, take {size:bytes}, and the loss holds two copies.",
    "missing_steps": ("The figures lack 1 step.", "The figures lack {count:,} steps."),
    "doubt.trace_stopped": "The trace does not show how the run ended. {reason}",
    "doubt.other_host": (
        "Cannot tell from here whether it still runs: it was traced on {host}, which is another host or container, has "
        "rebooted, or hides it. This file was last written {silence:duration} ago."
    ),
    "likewise": ("Likewise on 1 other rank.", "Likewise on {count:,} other ranks."),
    "peers_lost_it": (
        "1 other rank then lost it in a collective.",
        "{count:,} other ranks then lost it in a collective.",
    ),
}

_HOLDERS: dict[str, Template] = {
    "holder": "`{path}`, {what:article}, {size:bytes}",
    "holder.with_graphs": (
        "`{path}`, {what:article}, {size:bytes} with the graph that it pins",
        "`{path}`, {what:article}, {size:bytes} with the graphs that they pin",
    ),
    "holder.container": "{type} of {count:,} {item}",
    "holder.shaped": "{what} of {shape:shape}",
    "item": ("{type} object", "{type} objects"),  # no rule makes a plural of every class's name
    "item.builtin": ("{type}", "{type}s"),
    "item.Tensor": ("tensor", "tensors"),
    "item.ndarray": ("array", "arrays"),
    "item.str": ("string", "strings"),
    "item.bytes": ("byte string", "byte strings"),
    "pace.each_step": (", one more each step", ", {count:,} more each step"),
    "pace.in_steps": (", one more in 1 step", ", one more in {count:,} steps"),
    "pace.uneven": ", {added:.1f} more each step",
}

_POST_MORTEMS: dict[str, Template] = {
    "oom.device": "Ran out of memory (OOM) on {device} {facts:commas}.",
    "oom.host": "Ran out of memory (OOM) on the host {facts:commas}.",
    "oom.layer": "in the layer {layer}",
    "oom.line": "in {line:frame}",
    "oom.batch": "with a batch of {shape:shape}",
    "oom.request": "asking for {size:bytes}",
    "oom.long_sample": "Sample {index} of the batch has {length:,} tokens, and the others about {others:,}.",
    "oom.resumed": (
        "The run was resumed, and needs more than a fresh one: its first step copies the loaded optimizer state."
    ),
    "oom.tensors": "Tensors had reached {total:bytes} ({part} {size:bytes}).",
    "oom.limit": "The limit is {limit:bytes} of {kind:limit}.",
    "oom.limit_and_use": "The limit is {limit:bytes} of {kind:limit}, with {used:bytes} in use.",
    "oom.fragmented": "Enough was free, but only in pieces.",
    "oom.holders": "Held by {holders:semicolons}.",
    "oom.growing": "Memory had been growing, so a smaller batch would only put this off.",
    "killed.worker": "A loader worker died {place}.",
    "killed.worker_of_signal": "A loader worker died of {signal} {place}.",
    "killed.crash": "The process crashed in native code ({crash}) {place}{line}.",
    "killed.signal": "The process was stopped by {signal} {place}.",
    "killed.silently": "The process died {place}, with no exception.",
    "killed.sigkill": "That leaves SIGKILL, or an exit in native code.",
    "killed.resident": "Last seen: {size:bytes} resident, {room}.",
    "killed.tensors": "Tensors took {size:bytes} of the device's {limit:bytes}.",
    "killed.not_memory": "Nothing points to a lack of memory.",
    "killed.oom_killer": "The kernel's out-of-memory killer has struck since the run began: the likely cause.",
    "killed.oom_killer_despite_room": (
        "The kernel's out-of-memory killer has struck in its cgroup since the run began: memory rose suddenly, or the "
        "victim was another process."
    ),
    "killed.near_ulimit": "That is close to the limit, and native code aborts when an allocation fails.",
    "killed.no_kills": "That is close to the limit, but the kernel's count of kills does not confirm it.",
}

_MEMORY: dict[str, Template] = {
    "growth.tensors": "Tensors grew by {pace}.",
    "growth.process": "The process's memory grew, outside tensors, by {pace}.",
    "growth.workers": "The loader's workers grew by {pace}.",
    "growth.each_evaluation": "{size:bytes} at each of the last {times:,} evaluations",
    "growth.each_save": "{size:bytes} at each of the last {times:,} saves",
    "growth.each_epoch": "{size:bytes} an epoch of {steps:,} steps, from step {first:,} to {last:,}",
    "growth.in_jumps": "{size:bytes} every {steps:,} steps, from step {first:,} to {last:,}",
    "growth.each_step": "{size:bytes} a step from step {first:,} to {last:,}",
    "growth.holder": "The holder is {holder}{pace}.",
    "growth.holder_in_workers": "In each worker: {holder}{pace}.",
    "growth.native": "No Python object explains it, so it is native memory.",
    "growth.steps_left": (
        "At that rate the {limit:bytes} of {kind:limit} would last 1 more step{to_go}.",
        "At that rate the {limit:bytes} of {kind:limit} would last {count:,} more steps{to_go}.",
    ),
    "growth.to_go": ", with {steps:,} to go",
    "growth.may_level_off": "It may yet level off.",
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
    "idle.recompute": "recompute did nothing: backward ran no layer again.",
    "idle.micro_batch_size": (
        "micro_batch_size did nothing: a batch has only 1 sample.",
        "micro_batch_size did nothing: a batch has only {count:,} samples.",
    ),
    "idle.use_flash_attention": (
        "use_flash_attention did nothing: a CPU has no such kernel, and keeps the attention scores."
    ),
    "imbalance": "Rank {rank} peaked at {peak:bytes}{batch}, and the others at {usual:bytes}.",
    "imbalance.part": "It differs most in the part {part}: {size:bytes} more.",
}

_TIME: dict[str, Template] = {
    "input_bound": "Training waits for data {share:.0%} of the time: {wait:duration} of each {step:duration} step.",
    "slow_callback": "{name} takes {share:.0%} of the time: {each:duration} in each of {calls:,} calls.",
    "padding_waste": "{share:.0%} of the tokens are padding: {padding:,} of {tokens:,}.",
    "slowdown": "The phase {phase} slowed from {before:duration} to {after:duration} a step.",
    "slowdown.start": "It began at about step {step:,}.",
    "straggler": (
        "Rank {rank} holds the others up by {delay:duration} a step: it works for {own:duration} in the phase {phase}, "
        "and they for {usual:duration}."
    ),
    "straggler.others": ("Likewise 1 other rank.", "Likewise {count:,} other ranks."),
}

_STALLS: dict[str, Template] = {
    "collective.allreduce": "all-reduce",
    "collective.allgather": "all-gather",
    "collective.alltoall": "all-to-all",
    "collective.reducescatter": "reduce-scatter",
    "collective.backward": "backward's all-reduce",
    "collective.any": "a collective",
    "ranks": ("Rank {numbers:commas}", "Ranks {numbers:commas}"),
    "ranks.many": "Ranks {numbers:commas} and {more:,} more",
    "duration": "{time:duration}",
    "duration.at_least": "at least {time:duration}",
    "stall": "Nothing has moved for {duration} {place}{line}.",
    "stall.length": "Nothing has moved for {duration}.",
    "stall.stuck": ("{ranks} is stuck{line} {place}{others}.", "{ranks} are stuck{line} {place}{others}."),
    "stall.standing_still": (
        "{ranks} is standing still{line} {place}{others}.",
        "{ranks} are standing still{line} {place}{others}.",
    ),
    "stall.in_collective": (
        "{ranks} is in {collective:collective}{line} {place}{others}.",
        "{ranks} are in {collective:collective}{line} {place}{others}.",
    ),
    "stall.waiting_for_device": (
        "{ranks} is waiting for the device{line} {place}{others}.",
        "{ranks} are waiting for the device{line} {place}{others}.",
    ),
    "stall.died": "{ranks} died {place}{others}.",
    "stall.ran_out": "{ranks} ran out of memory {place}{others}.",
    "stall.raised": "{ranks} raised {error} {place}{others}.",
    "stall.silent": "{ranks} gave its last sign of life {place}{others}.",
    "stall.fewer_batches": "{ranks} had fewer batches, and left the loop after step {step:,}{others}.",
    "stall.left_early": "{ranks} left the loop early, after step {step:,}{others}.",
    "stall.others_wait": ("; rank {rank} waits for {whom}{where}", "; the other {count:,} wait for {whom}{where}"),
    "stall.others_lost": ("; rank {rank} lost {whom} {place}", "; the other {count:,} lost {whom} {place}"),
    "stall.whom": ("it", "them"),
    "stall.where": " in {collective:collective}",
    "stall.cannot_tell": "Cannot tell which rank holds the others up.",
    "stall.missing_traces": (
        "Cannot tell why without the trace of 1 more rank, which may be evaluating or saving.",
        "Cannot tell why without the trace of {count:,} more ranks, which may be evaluating or saving.",
    ),
    "stall.then_killed": "It was killed while stalled.",
    "stall.then_raised": "{error} ended it while stalled.",
    "stall.past": (
        "Nothing moved for {time:duration} {place}{line}. The run then went on, and its times include the wait."
    ),
    "stall.repeated": "It stalled {times:,} times, for {time:duration}.",
    "stall.busy_workers": "Of {workers} loader workers, {busy} had a batch in hand.",
    "stall.gil": (
        "No Python thread could run: native code held the GIL, there or in another thread, or the process was "
        "suspended."
    ),
}

# A remedy's id is the name of its first setting or, if it has none, its key up to the dot.
_ADVICE: dict[str, Template] = {
    "accumulate": "{settings} keeps the samples of a step{saving}.",
    "evaluate_fewer": "{settings} evaluates fewer samples at a time.",
    "fewer_workers": "{settings} makes fewer copies of the data.",
    "halve_batch": "{settings} halves the activations.",
    "halve_batch.accumulate": (
        "{settings} halves the activations. Call the optimizer after every second batch, and a step keeps its samples."
    ),
    "least_memory": "{settings} needs the least memory.",
    "load_less": "{settings} loads less at a time.",
    "more_workers": "{settings} shortens the wait, if the collator returns numpy arrays.",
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
    "our_arguments": "First import TrainingArguments from paddle_trainer, or mix TracingArguments into your own.",
    "our_arguments.formers": (
        "First import TrainingArguments from paddle_trainer.formers, or mix TracingArguments into your own."
    ),
    # Changes of code, for the peak
    "drop": "Leave it out.",
    "flash_attention": (
        "use_flash_attention=True in the model's configuration keeps no attention scores, on Ampere or later."
    ),
    "freeze": "Layers with trainable=False need no gradients and no optimizer state.",
    "half_precision": 'Loading the model with dtype="{dtype}" halves it.',
    "less_state": "Momentum keeps half of Adam's state, and SGD none.",
    "load_apart": (
        "The checkpoint's tensors are held beside the model's. For the best one, leave out load_best_model_at_end, "
        "and load it in a new process."
    ),
    "lora": "LoRA, or freezing layers, does without most of the gradients and the optimizer's state.",
    "more_memory": "Give the job more memory, or keep less data in the process.",
    "more_memory.to_save": "Saving copies the weights and the optimizer's state to the host: give the job more memory.",
    "no_grad": "Evaluate under `with paddle.no_grad():`, so that no activations are kept.",
    "no_grad.callback": "If {callback} runs the model, do so under paddle.no_grad(), and on fewer samples at a time.",
    "no_grad.any_callback": (
        "If the callback runs the model, do so under paddle.no_grad(), and on fewer samples at a time."
    ),
    "pad_to_multiple": "pad_to_multiple_of={length} in the collator leaves two lengths, so that blocks are used again.",
    "recompute": "Calling each {block} through paddle.distributed.fleet.utils.recompute trades time for them.",
    "run_under_budget": "Put {settings} before the same command. It offloads what does not fit, and changes no result.",
    "reduce_logits": (
        "Give the Trainer a preprocess_logits_for_metrics that keeps only what compute_metrics needs, such as "
        "lambda logits, labels: logits.argmax(-1)."
    ),
    "shorten_rows": "No setting would save much more, so shorten the longest samples.",
    "shorten_rows.outlier": "Truncate or drop the longest samples.",
    "shorten_rows.on_rank": "Cap the samples' length, or spread long samples over the ranks.",
    "smaller_inputs": "Smaller inputs need fewer activations.",
    "smaller_model": "Little but the model itself is left: only a smaller or quantized one needs less.",
    "smaller_model.weights": "It is the weights: build them in half precision, or split them over GPUs.",
    "weights_only": (
        "Resume with more memory, or load only the checkpoint's weights into the model and start a fresh run."
    ),
    # For growth
    "bound_cache.process": "Look for a list or a cache that grows in the data set, the collator or a callback.",
    "bound_cache.process_with_loop": (
        "Look for a list or a cache that grows in the data set, the collator or code in the loop."
    ),
    "bound_cache.workers": (
        "Each worker has its own copy of what the data set caches: drop the cache or bound it. Keep samples in numpy "
        "or Arrow arrays, since reading Python objects copies their pages."
    ),
    "bound_cache.function": "Give `{path}` a maxsize.",
    "bound_cache.dict": "Drop the cache `{path}`, or bound it as functools.lru_cache does.",
    "drop_graph": (
        "Store loss.item() or tensor.detach() in `{path}`: a tensor with a graph keeps its pass's activations."
    ),
    "find_holder": "Look for tensors that a callback or the model keeps; store loss.item() or tensor.detach() instead.",
    "find_holder.in_loop": "Look for tensors that the loop keeps; store loss.item() or tensor.detach() instead.",
    "keep_less": (
        "Keep less in `{path}`: only the last few, as in a deque with maxlen, or a number, or write them to disk."
    ),
    "keep_less.bounded": (
        "Let `{path}` take fewer than 1 item: so many will not fit.",
        "Let `{path}` take fewer than {count:,} items: so many will not fit.",
    ),
    "native_memory": "Look at native code that runs in each step, such as a custom operator, a decoder or a tokenizer.",
    # For a process that died
    "keep_terminal": "Its terminal closed. Start the job under nohup, tmux or a scheduler.",
    "more_cpu_time": "It used up its limit of CPU time: raise `ulimit -t`.",
    "numpy_batches": "Workers crash when the collator makes Paddle tensors: return numpy arrays from it.",
    "read_log": "Look in the job's log for a time limit, a pre-emption, a kill by hand or a crash in native code.",
    "read_log.crash": "Check what that line passes to native code, and look in the job's log for a last message.",
    "read_log.signal": "Something sent it that signal: look in the job's log for a time limit or a pre-emption.",
    "read_log.of_rank": "Stop the job, since the others cannot go on, and read that rank's log.",
    "resume_from_checkpoint": (
        "To go on, pass the path of {checkpoint}, in the job's output folder, to train() as resume_from_checkpoint."
    ),
    "shared_memory": "Workers pass batches through /dev/shm, which may be full: enlarge it.",
    # For lost time
    "call_less": "Let it work only on every tenth step, say, or hand the work to a thread.",
    "find_growth": "Look in that phase for what piles up: hooks added at each step, a list that is walked whole.",
    "group_by_length": "Batch samples of similar length together, or pack them with upstream's ZeroPaddingMapDataset.",
    "group_by_length.in_loop": "Batch samples of similar length together.",
    "pad_to_longest": 'Pad each batch only to its longest sample: padding="longest" in the collator, and none before.',
    "pad_to_longest.in_loop": "Pad each batch only to its longest sample.",
    "prepare_rows": "So does preparing the samples before training.",
    # For ranks and stalls
    "even_batches": "Give every rank the same number of batches, and let all ranks decide together to stop.",
    "move_layers.slow_stage": "Move layers off its pipeline stage, or check whether its device is throttled or shared.",
    "move_layers.full_stage": (
        "An earlier stage holds more batches at once, and the last the logits: move layers off that stage."
    ),
    "move_layers.uneven_state": (
        "The model or its optimizer state is split unevenly: move layers off that rank, or shard them finer."
    ),
    "read_summary": "`paddle-trainer summary` of all ranks' traces names the one that they wait for.",
    "same_collectives": "Every rank must call the same collectives in the same order. If so, check the network.",
    "slow_callback": "Look for a callback that works on that rank alone.",
    "slow_callback.in_loop": "Look for code in the loop that works on that rank alone.",
    "slow_device": "Check whether its batches are longer, and whether its device is throttled or shared.",
    "slow_storage": "Check that rank's storage and its share of the cores.",
    "stuck_line": (
        "Give what that line waits for a timeout. If it is only slow, raise trace_stall_seconds (Trainer or Tracer)."
    ),
}

CATALOGUE = _PHRASES | _HOLDERS | _POST_MORTEMS | _MEMORY | _TIME | _STALLS
CATALOGUE |= {f"advice.{key}": template for key, template in _ADVICE.items()}


def english_template(key: str) -> Template:
    """Return a message's template. Each lever brings the sentence that advises it."""
    if key in CATALOGUE:
        return CATALOGUE[key]
    return {f"advice.lever.{lever.setting}": lever.advice for lever in LEVERS}[key]
