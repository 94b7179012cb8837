"""`Session`, which knows where a run is, and the sinks that get its records. It knows no trainer."""
