"""How `summary` scales with the number of ranks: `python benchmarks/ranks.py`. Exits 1 if a target is missed."""

import argparse
import io
import sys
import tempfile
from pathlib import Path

from reading import MOST_MEMORY, MOST_SUPERLINEAR, header, least_costs, run_of, write

# isort: split


from paddle_trainer.analysis.summary import summarize
from paddle_trainer.report.screen import Screen
from paddle_trainer.report.terminal import HEIGHT, print_summary
from paddle_trainer.units import KIB, MIB


def gather(folder: Path, ranks: int, steps: int) -> Path:
    """Eight ranks to a host, and a folder for each host."""
    for rank in range(ranks):
        host = folder / f"node{rank // 8}"
        host.mkdir(parents=True, exist_ok=True)
        write(host / f"benchmark.rank{rank}.jsonl", header(rank, ranks), run_of(steps, seed=rank))
    return folder


def screen_of(folder: Path) -> list[str]:
    text = io.StringIO()
    print_summary(summarize(folder), Screen(text))
    return text.getvalue().splitlines()


def eight_screens_of(folder: Path) -> None:
    """As much work as the large run. The best of a few short jobs would gain from the machine's fast spells."""
    for _ in range(8):
        screen_of(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=512, help="of the large run; the small one has an eighth")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    few, many = options.ranks // 8, options.ranks
    with tempfile.TemporaryDirectory() as root:
        folders = [gather(Path(root, str(ranks)), ranks, options.steps) for ranks in (few, many)]
        small, large = least_costs([(eight_screens_of, folders[0]), (screen_of, folders[1])], options.rounds)
        screen = screen_of(folders[1])
    linearity = (large.seconds / many) / (small.seconds / (8 * few))
    each = (large.peak_bytes - small.peak_bytes) / (many - few)
    print(*screen, "", sep="\n")
    print(f"{many} ranks of {options.steps:,} steps: {large.seconds:.2f} s, {large.peak_bytes / MIB:.0f} MiB")
    print(f"  time a rank, against {few} ranks: {linearity:.2f}x; memory for each further rank: {each / KIB:.1f} KiB")
    print(f"  the screen: {len(screen)} lines of at most {max(map(len, screen))} columns")
    return 0 if linearity <= MOST_SUPERLINEAR and large.peak_bytes < MOST_MEMORY and len(screen) <= HEIGHT else 1


if __name__ == "__main__":
    sys.exit(main())
