"""Forecasts a model's memory from its config alone. It differs from `plan_memory` only in where its passes come from.

| File | Job |
|---|---|
| config.py, job.py | Read the question. They need no Paddle. |
| lazy_model.py | Builds the model at its true size, with no memory for its weights |
| widths.py | Chooses the widths of small models, and finds a size's formula from two of them |
| small_model.py | Records a small model's pass on the CPU, as a GPU would run it |
| segments.py | Turns three such recordings into formulas for each block of the true model |
| ranks.py | Shares the weights and the blocks out among GPUs |
| quantization.py, saved_quantization.py | Weigh quantized weights, and read a checkpoint's `quantization_config` |
| preference_loss.py, crowded_experts.py, mode_notes.py | DPO's loss, the worst routing among GPUs, and notes on both |
| estimator.py | Makes a `Forecast` for each GPU, and searches levers and layouts |
| answer.py | Puts that into JSON |
"""
