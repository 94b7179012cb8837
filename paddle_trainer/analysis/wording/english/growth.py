"""Memory that grows, and its holders."""

from paddle_trainer.language import Template

SENTENCES: dict[str, Template] = {
    "holder": "`{path}`, {what:article}, {size:bytes}",
    "holder.with_graphs": (
        "`{path}`, {what:article}, {size:bytes} with the graph that it pins",
        "`{path}`, {what:article}, {size:bytes} with the graphs that they pin",
    ),
    "holder.with_shared_graphs": "`{path}`, {what:article}, {size:bytes} with the graphs that it and other holders pin",
    "holder.field": "`{path}`, {what} in {count:,} of {records:,} records, {size:bytes}",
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
    "pace.uneven_steps": ", {added:.1f} more each step",
    "pace.each_call": (", one more each call", ", {count:,} more each call"),
    "pace.in_calls": (", one more in 1 call", ", one more in {count:,} calls"),
    "pace.uneven_calls": ", {added:.1f} more each call",
    "growth.tensors": "Tensors grew by {pace}.",
    "growth.process": "The process's memory grew, outside tensors, by {pace}.",
    "growth.workers": "The loader's workers grew by {pace}.",
    "growth.each_evaluation": "{size:bytes} at each of the last {times:,} evaluations",
    "growth.each_save": "{size:bytes} at each of the last {times:,} saves",
    "growth.each_epoch": "{size:bytes} an epoch of {steps:,} steps, from step {first:,} to {last:,}",
    "growth.in_jumps": "{size:bytes} every {steps:,} steps, from step {first:,} to {last:,}",
    "growth.each_step": "{size:bytes} a step from step {first:,} to {last:,}",
    "growth.holder": "The holder is {holder}{pace}.",
    "growth.holder_then": "At step {step:,} the holder was {holder}{pace}.",
    "growth.holder_in_workers": "In each worker: {holder}{pace}.",
    "growth.allocator": "That is no leak: it has been freed, and the C allocator keeps it.",
    "growth.native": "No Python object explains it, so it is native memory.",
    "growth.steps_left": (
        "At that rate the {limit:bytes} of {kind:limit} would last 1 more step{to_go}.",
        "At that rate the {limit:bytes} of {kind:limit} would last {count:,} more steps{to_go}.",
    ),
    "growth.when_filled": "Once every record is filled, that takes {size:bytes}.",
    "growth.when_filled_in_workers": (
        "An epoch fills {size:bytes} among them, and persistent workers go on until each has as much."
    ),
    "growth.to_go": ", with {steps:,} to go",
    "growth.may_level_off": "It may yet level off.",
}

ADVICE: dict[str, Template] = {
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
    "no_grad.kept_outputs": (
        "Run the model under `with paddle.no_grad():`. Without it each output in `{path}` keeps its pass's "
        "activations, even after eval()."
    ),
    "keep_less.in_records": (
        "Do not leave what is loaded in `{path}`: return it, or fill a copy of the record, as copy.copy(record) makes."
    ),
    "native_memory": "Look at native code that runs in each step, such as a custom operator, a decoder or a tokenizer.",
}
