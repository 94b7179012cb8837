from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def fast_matrix_products(monkeypatch):
    """Paddle's MKL does not use AVX2 on an AMD processor unless told to, and real models then take twice as long."""
    processor = Path("/proc/cpuinfo")
    if processor.exists() and {"AuthenticAMD", "avx2"} <= set(processor.read_text().split()):
        monkeypatch.setenv("MKL_DEBUG_CPU_TYPE", "5")
