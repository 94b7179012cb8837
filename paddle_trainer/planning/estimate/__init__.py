"""Forecasts a model's memory from its configuration alone, by probing narrow twins of it.

config.py reads the files, and skeleton.py builds the model without its weights. twin.py probes it at tiny widths, as a
card would run it (compat/half_on_cpu.py, compat/stand_ins.py), and formulas.py scales each allocation up. ranks.py
shares the result out among cards, and estimate.py makes a `Forecast` of it.
"""
