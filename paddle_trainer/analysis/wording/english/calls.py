"""Predictors and services, whose unit is a call."""

from paddle_trainer.language import Template

SENTENCES: dict[str, Template] = {
    "shape": "{shape:shape}",
    "call_oom.call": "in call {number:,} of {name}",
    "call_oom.inputs": "with an input of {shapes:and}",
    "call_oom.overlaps": "Calls in other threads held memory at the same time.",
    "call_oom.caught": (
        "The program caught that and went on.",
        "The program caught that and went on, as it has for {count:,} calls in all.",
    ),
    "call_oom.growing": "Memory had been growing, so smaller inputs would only put this off.",
    "call_killed": "It was in call {number:,} of {name}, with an input of {shape:shape}{usual}.",
    "call_killed.usual": ", about {times:,} times the usual",
    "unusual_call": "{name} needed most in its call {number:,}: {size:bytes}.",
    "call_growth.tensors": "Tensors grew by {pace}.",
    "call_growth.process": "The process's memory grew by {pace}.",
    "call_growth.pace": "{size:bytes} a call from call {first:,} to {last:,}",
    "call_growth.left": (
        "At that rate the {limit:bytes} of {kind:limit} would last 1 more call.",
        "At that rate the {limit:bytes} of {kind:limit} would last {count:,} more calls.",
    ),
    "call_growth.holder_then": "At call {call:,} the holder was {holder}{pace}.",
    "call_growth.copies": "The program keeps making predictors, and {count:,} are alive.",
    "call_growth.out_of_sight": "The holder is out of the search's sight, as an object inside a library may be.",
    "call_growth.no_heap": (
        "No Python object or new shape explains it. On this system, native memory cannot be told from what the "
        "allocator keeps."
    ),
    "call_growth.native": (
        "It is native memory: no Python object holds it, it does not come with new shapes, and it has not been freed."
    ),
    "call_growth.inside": "It is allocated while the model runs.",
    "call_growth.outside": "It is allocated between the model's calls.",
    "shape_cache": (
        "The process went from {before:bytes} to {after:bytes}, growing with each new input shape: {size:bytes} for "
        "{shapes:,} shapes."
    ),
    "shape_cache.onednn": "That is no leak, but oneDNN's cache of kernels for each shape. {name} gets the most shapes.",
    "shape_cache.any": "That is no leak, but a cache of kernels for each shape. {name} gets the most shapes.",
    "allocator.host": (
        "The process went from {before:bytes} to {after:bytes}. That is no leak: {size:bytes} of it has been freed, "
        "and the C allocator keeps it for later calls."
    ),
    "allocator.device": (
        "Paddle's allocator reserves {reserved:bytes} for {tensors:bytes} of tensors. That is no leak: it keeps the "
        "rest as a cache for later calls."
    ),
    "allocator.buffers": "{name} keeps {size:bytes} of tensors between calls. That is no leak, but its own buffers.",
    "allocator.call": "Call {number:,} of {name} filled it: an input of {shape:shape} needed {size:bytes}.",
}

ADVICE: dict[str, Template] = {
    "limit_call": "{settings} keeps to a size that has run.",
    "quarter_of_image": "{settings} needs about a quarter of the memory.",
    "one_at_a_time": "Give the model one image or sample at a time.",
    "fewer_threads": "Let one thread at a time call the model, as with a lock or a queue.",
    "smaller_model.to_predict": (
        "The loaded models take {size:bytes} before any call: load fewer at a time, or export them in half precision."
    ),
    "one_predictor": "Make the predictor once, and use it for every call.",
    "find_holder.in_service": "Look for results, inputs or exceptions that the program keeps after each call.",
    "native_memory.in_service": (
        "Look at native code that runs for each request, such as a decoder or a library called through ctypes."
    ),
    "native_memory.in_model": "Look at the model's custom operators and hooks, and try another release of Paddle.",
    "onednn_capacity": "ONEDNN_PRIMITIVE_CACHE_CAPACITY=16 in the environment bounds oneDNN's own part of it.",
    "round_shapes": "Padding the inputs to a few fixed sizes stops it, and keeps the speed.",
    "onednn_off": "{settings} turns oneDNN off, which stops it, but calls may be slower.",
    "malloc_threshold": (
        "To have it given back, at some cost in speed, start the program with MALLOC_MMAP_THRESHOLD_=131072 in its "
        "environment."
    ),
    "malloc_threshold.too": "MALLOC_MMAP_THRESHOLD_=131072 also gives back what was freed, at some cost in speed.",
    "malloc_trim": 'Or call ctypes.CDLL("libc.so.6").malloc_trim(0) after a large input.',
    "release_cache": "If another program needs the room, call predictor.try_shrink_memory() after a large input.",
    "release_cache.of_layer": (
        "If another program needs the room, call paddle.device.empty_cache() after a large input."
    ),
}
