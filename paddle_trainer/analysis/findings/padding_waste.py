"""Much of each batch is padding."""

from collections.abc import Iterator

from paddle_trainer.analysis.digest import Digest
from paddle_trainer.analysis.figures import Finding, RankSummary

_LEAST_SHARE = 0.6  # rows of evenly spread lengths, padded to each batch's longest, come close to a half
_LEAST_STEPS = 3


def check(digest: Digest, rank: RankSummary) -> Iterator[Finding]:
    totals, share = digest.steps, digest.steps.padding_share
    if share is None or share < _LEAST_SHARE or totals.inspected_steps < _LEAST_STEPS:
        return
    yield Finding(
        id="padding_waste",
        severity="warning",
        message=f"{share:.0%} of the tokens are padding: {totals.padding:,} of {totals.inspected_tokens:,}.",
        advice='Pad each batch only to its longest row (padding="longest" in the collator, not "max_length"), and '
        f"batch rows of similar length together. That saves up to {share:.0%} of the passes' time.",
        evidence={"share": share},
    )
