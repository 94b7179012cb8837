"""What a system other than Linux lacks, and what the user gets instead. docs/install.md has the same list."""

from paddle_trainer.language import Phrase

_OUTSIDE_LINUX = {
    Phrase("exact process peak"): Phrase(
        "A thread samples it. A short spike is missed, unless it is the highest so far."
    ),
    Phrase("stalls with the GIL"): Phrase(
        "While native code keeps the GIL, a stall shows only once it is over, and has no stack."
    ),
    Phrase("loader workers"): Phrase("Paddle ignores num_workers here, and loads data in the training process."),
    Phrase("the C heap"): Phrase(
        "It is not measured. Growth is still found, but never put down to native memory or to malloc."
    ),
    Phrase("cause of a kill"): Phrase(
        "A crash has its stack. Any other kill leaves only the last step and phase. End a multiprocessing.Pool with "
        "close() and join(), or its workers read as killed."
    ),
}
_ON_WINDOWS = {
    Phrase("forecasts"): Phrase(
        "Paddle's profiler has too coarse a clock here, so plan_memory() refuses, and estimate gives no peak: use WSL "
        "for them. A budget makes room as memory fills up."
    ),
    Phrase("OOM on the host"): Phrase(
        "Paddle raises no error here, and crashes with an access violation. The trace has the line and the memory "
        "that was left. A budget stops short of the limit."
    ),
    Phrase("OOM on a GPU"): Phrase(
        "NVIDIA's driver may use host memory once the GPU is full, and the job then slows down instead. "
        "A budget keeps it on the GPU."
    ),
    Phrase("GPU use by process"): Phrase("The driver gives only the whole GPU's, unless it is in TCC mode."),
}

MISSING_BY_PLATFORM = {"win32": _OUTSIDE_LINUX | _ON_WINDOWS, "darwin": _OUTSIDE_LINUX}
