"""Formats bytes and nanoseconds for people. The units read the same in every language."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40
FLOAT32_BYTES = 4
MILLISECOND = 1_000_000
SECOND = 1_000_000_000


def format_bytes(size: float) -> str:
    for unit, name, decimals in ((TIB, "TiB", 2), (GIB, "GiB", 2), (MIB, "MiB", 1), (KIB, "KiB", 1)):
        if abs(size) >= unit:
            return f"{size / unit:,.{decimals}f} {name}"
    return f"{round(size)} B"


def format_seconds(seconds: float) -> str:
    return format_duration(seconds * SECOND)


def format_duration(nanoseconds: float) -> str:
    seconds = nanoseconds / SECOND
    if abs(seconds) < 1:
        return f"{nanoseconds / MILLISECOND:.1f} ms"
    if abs(seconds) < 120:
        return f"{seconds:.1f} s"
    if abs(seconds) < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"
