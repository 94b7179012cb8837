"""A decoder that is put together from its parts, for a model whose class is not installed or does not run on a CPU.

It is plain Paddle, and is measured as a class would be. Its layers keep the tensors that the real ones keep, but what
they compute means nothing.

| File | Job |
|---|---|
| families.py | What a family's config leaves unsaid. A new family is one row. |
| description.py | Reads a config into a list of parts and their sizes |
| keys.py | Hands out a config's values, and refuses a key that nothing has asked for |
| vision.py | Counts the parameters of a vision tower |
| decoder.py, attention.py, feed_forward.py, norm.py, linear.py | The layers. Only these need Paddle. |
| quantized.py, exchange.py, fused_loss.py | More layers: for QLoRA, expert parallel and a fused head and loss |
"""
