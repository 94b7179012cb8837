"""Forecasts a model's memory from its config alone. It differs from `plan_memory` only in where its passes come from.

| File | Job |
|---|---|
| hub.py, files.py | Find a config or a job's file, and open it |
| config.py, text_model.py, arguments_file.py, job.py | Read the question. Up to here, nothing needs Paddle. |
| job_file/ | Reads the YAML of PaddleFormers' command, and finds the lines to change |
| method.py | Chooses what to measure: the model's class, or a decoder by parts |
| models.py, built.py, upstream.py, parts/ | Build the one or the other |
| lazy_model.py | Weighs the model at its true size, with no memory for its weights |
| widths.py | Chooses the widths of small models, and finds a size's formula from two of them |
| small_model.py | Records a small model's pass on the CPU, as a GPU would run it |
| segments.py | Turns three such recordings into formulas for each block of the true model |
| ranks.py | Shares the weights and the blocks out among GPUs |
| quantization.py, saved_quantization.py | Weigh quantized weights, and read a checkpoint's `quantization_config` |
| preference_loss.py, crowded_experts.py, mode_notes.py | DPO's loss, the worst routing among GPUs, and notes on both |
| estimator.py | Makes a `Forecast` for each GPU, and searches levers and layouts |
| answer.py | Puts that into JSON |
"""
