"""Lost time, ranks that hold others up, and stalls."""

from paddle_trainer.language import Template

SENTENCES: dict[str, Template] = {
    "input_bound": "Training waits for data {share:.0%} of the time: {wait:duration} of each {step:duration} step.",
    "slow_callback": "{name} takes {share:.0%} of the time: {each:duration} in each of {calls:,} calls.",
    "padding_waste": "{share:.0%} of the tokens are padding: {padding:,} of {tokens:,}.",
    "slowdown": "The phase {phase:phase_name} slowed from {before:duration} to {after:duration} a step.",
    "slowdown.start": "It began at about step {step:,}.",
    "straggler": (
        "Rank {rank} holds the others up by {delay:duration} a step: it works for {own:duration} in the phase "
        "{phase:phase_name}, and they for {usual:duration}."
    ),
    "straggler.others": ("Likewise 1 other rank.", "Likewise {count:,} other ranks."),
    "collective.allreduce": "all-reduce",
    "collective.allgather": "all-gather",
    "collective.alltoall": "all-to-all",
    "collective.reducescatter": "reduce-scatter",
    "collective.backward": "backward's all-reduce",
    "collective.any": "a collective",
    "ranks": ("Rank {numbers:names}", "Ranks {numbers:names}"),
    "ranks.many": "Ranks {numbers:names} and {more:,} more",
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
    "stall.others_wait": "; the other {count:,} wait for {whom}{where}",
    "stall.other_waits": "; rank {rank} waits for {whom}{where}",
    "stall.others_lost": "; the other {count:,} lost {whom} {place}",
    "stall.other_lost": "; rank {rank} lost {whom} {place}",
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

ADVICE: dict[str, Template] = {
    # For lost time
    "call_less": "Let it work only on every tenth step, say, or hand the work to a thread.",
    "find_growth": "Look in that phase for what piles up: hooks added at each step, a list that is walked whole.",
    "group_by_length": "Batch samples of similar length together, or pack them with upstream's ZeroPaddingMapDataset.",
    "group_by_length.in_loop": "Batch samples of similar length together.",
    "pad_to_longest": 'Pad each batch only to its longest sample: padding="longest" in the collator, and none before.',
    "pad_to_longest.in_loop": "Pad each batch only to its longest sample.",
    "prepare_rows": "So does preparing the samples before training.",
    "prepare_rows.alone": "Prepare the samples before training: on this system Paddle's loader has no workers.",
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
    "stuck_line.in_yaml": "Check what that line waits for. If it is only slow, raise trace_stall_seconds.",
}
