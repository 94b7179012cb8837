import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_trainer.quantities import parse_budget
from paddle_trainer.units import GIB, KIB, MIB, TIB, format_bytes

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("20GiB", 20 * GIB),
        ("20 GB", 20 * 10**9),
        ("20gb", 20 * 10**9),
        ("512m", 512 * MIB),
        ("512MB", 512 * 10**6),
        ("4Gi", 4 * GIB),
        ("1.5 TiB", 3 * TIB // 2),
        (".5k", KIB // 2),
        ("100 B", 100),
        (" 8\N{NO-BREAK SPACE}GiB\n", 8 * GIB),
        ("4.35 GB", 4_350_000_000),  # in floating point it is a byte less
        ("90%", 900),
        ("100 %", 1000),
    ],
)
def test_accepted_forms(text, size):
    assert parse_budget(text).of(1000) == size


@pytest.mark.parametrize(
    "text",
    [
        *(
            "20",
            20,
            0.9,
            None,
            True,
            b"20GiB",
            "",
            "GiB",
            "-1GiB",
            "0GiB",
            "0.4b",
            "0%",
            "101%",
            "20 gigs",
            "20GiB each",
        ),
        *("1,5 GB", "1,024 MB", "1e3MB", "1_0GB", "1/2 GB", "nanGB", "inf%", "1.2.3g", "20 G B", "20GB%"),
        "\N{ARABIC-INDIC DIGIT FIVE}GB",
        "5\N{KELVIN SIGN}B",
        pytest.param("9" * 5000 + "GB", id="long"),
    ],
)
def test_anything_else_is_refused_with_the_accepted_forms(text):
    with pytest.raises(ValueError, match=r'^memory_budget .*"20GiB".*"20 GB".*"90%"') as refusal:
        parse_budget(text, "memory_budget")
    assert len(str(refusal.value)) < 250


@quick
@given(st.text("0123456789.,%-e kKmMgGiIbB\n", max_size=8) | st.text(max_size=5))
def test_text_gives_a_positive_budget_or_a_refusal(text):
    try:
        outcome = parse_budget(text).amount > 0
    except ValueError as refusal:
        outcome = "20GiB" in str(refusal)
    assert outcome


@quick
@given(st.integers(1, 999), st.sampled_from([1, KIB, MIB, GIB, TIB]))
def test_it_reads_what_the_library_prints(count, unit):
    assert parse_budget(format_bytes(count * unit)).of(0) == count * unit
