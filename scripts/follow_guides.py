"""Follows the READMEs and the guides as a reader would, with a built wheel in a fresh environment.

    python3 scripts/follow_guides.py                                  # all of them: `make follow-guides`
    python3 scripts/follow_guides.py docs/leaks.md docs/zh/leaks.md --environments /tmp/mine

A page's fenced blocks run in order, in one bash, in an empty folder with a copy of examples/. README.zh-CN.md and the
pages in docs/zh run with PADDLE_TRAINER_LANG=zh, and the others with `en`.

- `console`: a line that starts with `$ ` is a command, and goes on after a final backslash. The lines below it must
  appear, in that order, in what it really prints. Numbers, units of size and time, run ids, absolute paths, bars, rules
  and white space are ignored, and so is line wrapping. `...` stands for anything, as a line or within one.
- `sh`: each line is a command.
- A block whose first line is a comment with a file's name, such as `# train.py` or `# job.yaml`, is saved as that file.
- Other blocks are not run. Those of Python are reported.

Each command must exit with 0. A comment on a line of its own changes how the next block is followed:

    <!-- follow: fails -->          A command in it fails. Only one whose output is shown may.
    <!-- follow: offline -->        It starts Paddle's launcher, so each command gets a network with only 127.0.0.1.
    <!-- follow: skip REASON -->    It cannot run here, and is reported as not run.

`<!-- follow: needs formers -->` or `<!-- follow: needs paddleseg -->`, anywhere, replaces the page's [cpu] extra.
The real output is kept in output/guides, for pasting.
"""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent

# The arguments of each `pip install`. PaddleSeg's are those of the Makefile.
STACKS = {
    "cpu": [["paddle-trainer[cpu] @ {wheel}"]],
    "formers": [["paddle-trainer[formers] @ {wheel}"]],
    "paddleseg": [
        ["paddle-trainer @ {wheel}", "paddlepaddle==3.3.1", "paddleseg==2.8.0", "numpy<2", "setuptools"],
        ["--no-deps", "opencv-python-headless==4.5.5.64"],
    ],
}
OFFLINE = "GLOO_SOCKET_IFNAME=lo unshare --map-root-user --net bash -c"

_BLOCK = re.compile(r"((?:^<!-- follow: [^\n]* -->\n+)*)^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")
_VARYING = re.compile(
    r"\d{8}-\d{6}-[0-9a-f]{6}"  # a run's id
    r"|(?<![\w.])/[\w./-]+"  # an absolute path
    r"|-?\d(?:[\d,.]*\d)?(?:e[+-]?\d+)?"  # a number
    r"|\b(?:[KMGT]i?B|B|[nuµm]?s|min|h)\b",  # a unit, which changes with the number
    re.ASCII,
)
_DRAWING = re.compile(r"[\s\u2500-\u259f]")


@dataclass
class Command:
    text: str
    shown: list[str] = field(default_factory=list)


@dataclass
class Block:
    line: int
    kind: str
    text: str
    marks: dict[str, str]

    def file_name(self) -> str | None:
        match = _FILE_NAME.match(self.text)
        return match and match[1]

    def commands(self) -> list[Command]:
        found: list[Command] = []
        for line in re.split(r"(?<!\\)\n", self.text):
            if self.kind == "sh" and line.strip() and not line.startswith("#"):
                found.append(Command(line))
            elif self.kind == "console" and line.startswith("$ "):
                found.append(Command(line[2:]))
            elif found and self.kind == "console":
                found[-1].shown.append(line)
        return found


def all_pages() -> list[Path]:
    """A guide is a page with a Chinese version, and something to run."""
    pages = [REPOSITORY / "README.md", REPOSITORY / "README.zh-CN.md"]
    for chinese in sorted(REPOSITORY.glob("docs/zh/*.md")):
        pages += [REPOSITORY / "docs" / chinese.name, chinese]
    return [page for page in pages if read_blocks(page)]


def read_blocks(page: Path) -> list[Block]:
    text = page.read_text(encoding="utf-8")
    return [
        Block(text.count("\n", 0, match.start(2)) + 1, match[2], match[3], read_marks(match[1]))
        for match in _BLOCK.finditer(text)
    ]


def read_marks(text: str) -> dict[str, str]:
    return dict(re.findall(r"<!-- follow: (\w+) ?(.*?) -->", text))


def essence(text: str) -> str:
    return _DRAWING.sub("", _VARYING.sub("", text))


def lines_not_printed(shown: list[str], printed: str) -> list[str]:
    rest, missing = essence(printed), []
    for line in shown:
        for piece in filter(None, map(essence, line.split("..."))):
            _, found, after = rest.partition(piece)
            if not found:
                missing.append(line)
                break
            rest = after
    return missing


def build_wheel(scratch: Path, python: Path) -> Path:
    """Build from a copy, so that nothing is left in the checkout and nothing stale gets in."""
    source = scratch / "source"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "paddle_trainer", source / "paddle_trainer", ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    subprocess.run([python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, source], check=True)
    return next(scratch.glob("*.whl"))


def install(environment: Path, *arguments: str) -> None:
    subprocess.run([REPOSITORY / "scripts/install", environment, *arguments], check=True, stdout=subprocess.DEVNULL)


def install_stack(environment: Path, stack: str, wheel: Path) -> None:
    for arguments in STACKS[stack]:
        install(environment, *(argument.format(wheel=wheel.as_uri()) for argument in arguments))
    install(environment, "--force-reinstall", "--no-deps", str(wheel))


def write_script(blocks: list[Block], results: Path) -> Path:
    """Each command leaves its output and its status in `results`, under its block's line and its own place."""
    lines = []
    for block in blocks:
        name = block.file_name()
        if name:
            lines.append(f"printf %s {shlex.quote(block.text)} > {name}")
        for index, command in enumerate(block.commands()):
            text, result = command.text, shlex.quote(str(results / f"{block.line}-{index}"))
            if "offline" in block.marks:
                text = f"{OFFLINE} {shlex.quote('ip link set lo up && ' + text)}"
            lines.append(f"{{ {text}\n}} > {result}.out 2>&1; echo $? > {result}.status")
    script = results / "page.sh"
    script.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return script


def readers_variables(page: Path, environment: Path) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PADDLE_TRAINER"))}
    is_chinese = page.parent.name == "zh" or page.name == "README.zh-CN.md"
    return variables | {
        "PATH": f"{environment / 'bin'}{os.pathsep}{variables['PATH']}",
        "PADDLE_TRAINER_LANG": "zh" if is_chinese else "en",
        "PYTHONUNBUFFERED": "1",  # so that the two streams interleave as on a terminal
        "COLUMNS": "100",
    }


def run_script(script: Path, folder: Path, variables: dict[str, str], seconds: float) -> None:
    shell = subprocess.Popen(
        ["bash", script], cwd=folder, env=variables, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)  # and whatever the page left in the background
        shell.wait()


def read_result(path: Path) -> str:
    if not path.exists():
        return ""
    return re.sub(r"\x1b\[[\d;]*m", "", path.read_text(encoding="utf-8", errors="replace"))


def check_block(block: Block, results: Path, log: list[str]) -> list[str]:
    faults, has_failed = [], False
    for index, command in enumerate(block.commands()):
        printed = read_result(results / f"{block.line}-{index}.out")
        status = read_result(results / f"{block.line}-{index}.status").strip()
        log.append(f"$ {command.text}\n{printed}")
        if not status:
            faults.append(f"did not finish: {command.text}")
        elif status != "0" and "fails" in block.marks and any(command.shown):
            has_failed = True
        elif status != "0":
            faults.append(f"exited with {status}: {command.text}")
        faults += [f"was not printed: {line}" for line in lines_not_printed(command.shown, printed)]
    if "fails" in block.marks and not has_failed:
        faults.append("no command failed")
    return faults


def blocks_to_follow(page: Path) -> list[Block]:
    blocks = []
    for block in read_blocks(page):
        if "skip" in block.marks:
            print(f"  line {block.line} is not run: {block.marks['skip']}")
        elif block.kind == "python" and not block.file_name():
            print(f"  line {block.line} is not run: the block names no file")
        else:
            blocks.append(block)
    return blocks


def follow(page: Path, environment: Path, options: argparse.Namespace) -> bool:
    blocks, faults, log = blocks_to_follow(page)[: options.blocks], [], []
    with tempfile.TemporaryDirectory() as scratch:
        results, folder = Path(scratch), Path(scratch, "reader")
        shutil.copytree(REPOSITORY / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
        run_script(write_script(blocks, results), folder, readers_variables(page, environment), options.timeout)
        for block in blocks:
            faults += [f"  line {block.line} FAILED, {fault}" for fault in check_block(block, results, log)]
    log_file = options.logs / f"{page.resolve().parent.name}-{page.stem}.log"
    log_file.parent.mkdir(parents=True, exist_ok=True)
    log_file.write_text("\n".join(log), encoding="utf-8")
    print(*faults, f"  {len(log)} commands, {len(faults)} faults; the output is in {log_file}", sep="\n")
    return not faults


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, default=all_pages())
    parser.add_argument("--environments", type=Path, help="keep the environments here, and reinstall only the wheel")
    parser.add_argument("--wheel", type=Path, help="install this wheel, and build none")
    parser.add_argument("--logs", type=Path, default=REPOSITORY / "output/guides", help="where the real output goes")
    parser.add_argument("--blocks", type=int, help="follow only the first so many blocks of each page")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for a page")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    stacks = {page: read_marks(page.read_text(encoding="utf-8")).get("needs", "cpu") for page in options.pages}
    with tempfile.TemporaryDirectory() as scratch:
        environments = (options.environments or Path(scratch)).resolve()
        wheel = options.wheel
        for stack in sorted(set(stacks.values())):
            if not wheel:
                install(environments / stack, "pip")
                wheel = build_wheel(Path(scratch), environments / stack / "bin/python")
            install_stack(environments / stack, stack, wheel.resolve())
        failed = []
        for page, stack in stacks.items():
            print(page, flush=True)
            started = time.monotonic()
            if not follow(page, environments / stack, options):
                failed.append(str(page))
            print(f"  {time.monotonic() - started:.0f} s", flush=True)
    if failed:
        sys.exit(f"These pages could not be followed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
