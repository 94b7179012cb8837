"""Running out of memory, and processes that died."""

from paddle_trainer.language import Template

SENTENCES: dict[str, Template] = {
    "oom.device": "Ran out of memory (OOM) on {device} {facts:commas}.",
    "oom.host": "Ran out of memory (OOM) on the host {facts:commas}.",
    "ledger.out_of_memory": "It ran out of memory (OOM).",
    "oom.layer": "in the layer {layer}",
    "oom.line": "in {line:frame}",
    "oom.batch": "with a batch of {shape:shape}",
    "oom.request": "asking for {size:bytes}",
    "oom.long_sample": "Sample {index} of the batch has {length:,} tokens, and the others about {others:,}.",
    "unusual_input": "The input `{name}` was {shape:shape}, about {times:,} times its usual size of {usual:shape}.",
    "oom.resumed": (
        "The run was resumed, and needs more than a fresh one: its first step copies the loaded optimizer state."
    ),
    "oom.tensors": "Tensors had reached {total:bytes} ({part:part} {size:bytes}).",
    "oom.limit": "The limit is {limit:bytes} of {kind:limit}.",
    "oom.limit_and_use": "The limit is {limit:bytes} of {kind:limit}, with {used:bytes} in use.",
    "oom.fragmented": "Enough was free, but only in pieces.",
    "oom.holders": "Held by {holders:semicolons}.",
    "oom.growing": "Memory had been growing, so a smaller batch would only put this off.",
    "killed.worker": "A loader worker died {place}.",
    "killed.worker_of_signal": "A loader worker died of {signal} {place}.",
    "shared_memory": "Shared memory (/dev/shm) has {size:bytes}, of which {free:bytes} is free.",
    "shared_memory.needed": "The {count:,} batches in flight, of {batch:bytes} each, need {needed:bytes}.",
    "shared_memory.enough": "That fits, so the data set's own code is the likelier cause, as with a mapped file.",
    "killed.crash": "The process crashed in native code ({crash}) {place}{line}.",
    "killed.signal": "The process was stopped by {signal} {place}.",
    "killed.silently": "The process died {place}, with no exception.",
    "killed.sigkill": "That leaves SIGKILL, or an exit in native code.",
    "killed.by_signal": "That leaves a signal such as SIGKILL or SIGTERM, or an exit in native code.",
    "killed.on_windows": "That leaves Task Manager, taskkill, a closed console, or an exit in native code.",
    "killed.refused_on_windows": (
        "On Windows, Paddle crashes like this when a request for host memory is refused, so one large tensor may be "
        "the cause."
    ),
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

ADVICE: dict[str, Template] = {
    "delete_checkpoint": "Delete {checkpoint} from the output folder: it is half written.",
    "keep_terminal": "Its terminal closed. Start the job under nohup, tmux or a scheduler.",
    "limit_input": (
        "Limit `{name}` to {shape:shape}, the largest ordinary size that has run: scale down, cut, split or skip what "
        "is larger."
    ),
    "more_cpu_time": "It used up its limit of CPU time: raise `ulimit -t`.",
    "numpy_batches": "Workers crash when the collator makes Paddle tensors: return numpy arrays from it.",
    "read_log": "Look in the job's log for a time limit, a pre-emption, a kill by hand or a crash in native code.",
    "read_log.crash": "Check what that line passes to native code, and look in the job's log for a last message.",
    "read_log.signal": "Something sent it that signal: look in the job's log for a time limit or a pre-emption.",
    "read_log.of_rank": "Stop the job, since the others cannot go on, and read that rank's log.",
    "resume_from_checkpoint": (
        "To go on, pass the path of {checkpoint}, in the job's output folder, to train() as resume_from_checkpoint."
    ),
    "resume_from_checkpoint.in_yaml": (
        "To go on from {checkpoint}, run the same command with `overwrite_output_dir: false` and "
        "`resume_from_checkpoint: null`."
    ),
    "resume_in_stage_1": "Also set {settings}: under stage2, PaddleFormers does not load the optimizer's moments.",
    "shared_memory": "Workers pass batches through /dev/shm, which may be full: enlarge it.",
    "shared_memory.size": (
        "Start the container with --shm-size={size}, or run `mount -o remount,size={size} /dev/shm` as root."
    ),
}
