"""Makes a step fit in memory, with the same gradient. `Fitter` is where a trainer comes in."""
