"""The test rig. `tests/conftest.py` shows how to use it."""
