"""Follows pages of the manual as a reader would. docs/contributing.md says what a block's words mean.

As a script, it runs the named pages in the current folder, in one process.
"""

import doctest
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

import dlop

ROOT = Path(__file__).resolve().parents[2]
WORDS = {"from", "save", "gpu", "skip"}


@dataclass
class Block:
    place: str
    language: str
    words: dict
    text: str
    output: str = ""


def blocks_of(page):
    """A `text` block that follows a Python block is its output."""
    source = page.read_text(encoding="utf-8")
    blocks = []
    for fence in re.finditer(r"^```(\w*)(.*)\n((?s:.*?))^```$", source, re.MULTILINE):
        line = source.count("\n", 0, fence.start()) + 1
        words = dict(word.partition("=")[::2] for word in fence[2].split())
        assert words.keys() <= WORDS, f"{page}:{line}: a block's words are {sorted(WORDS)}"
        if fence[1] == "text" and blocks and blocks[-1].language == "python" and not blocks[-1].output:
            blocks[-1].output = fence[3]
        else:
            blocks.append(Block(f"{page}:{line}", fence[1], words, fence[3]))
    return blocks


def is_quoted(block):
    """Whether the block is consecutive lines of the file that it names, but for their common indent."""
    lines = (ROOT / block.words["from"]).read_text(encoding="utf-8").splitlines(keepends=True)
    count = block.text.count("\n")
    return any(textwrap.dedent("".join(lines[i : i + count])) == block.text for i in range(len(lines)))


def is_tutorial(page):
    """Such a page has no block that goes unchecked. Of the others, only the Python is run."""
    return page.parent.name == "tutorials" or page.name in ("README.md", "porting.md")


def steps_of(page):
    """Python that is quoted from a file runs too, since a reader types it without that file's imports."""
    languages = ("python", "console") if is_tutorial(page) else ("python",)
    return [
        block
        for block in blocks_of(page)
        if "save" in block.words or (block.language in languages and "skip" not in block.words)
    ]


def _printed_by(work):
    """All that reaches the standard output, from native code and child processes too."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as capture:
        terminal = os.dup(1)
        os.dup2(capture.fileno(), 1)
        try:
            work()
        finally:
            sys.stdout.flush()
            os.dup2(terminal, 1)
            os.close(terminal)
            capture.seek(0)
            printed = capture.read()
            print(printed, end="", flush=True)
    return printed


def _run_python(block, module):
    # In a file, since `dlop.elementwise` reads a function's source.
    file = Path(f"{Path(block.place).name.replace(':', '-')}.py").absolute()
    file.write_text(block.text, encoding="utf-8")
    return block.output, _printed_by(lambda: exec(compile(block.text, file, "exec"), vars(module)))


def _run_console(block):
    lines = block.text.splitlines(keepends=True)
    script = "".join(line[2:] for line in lines if line.startswith("$ "))
    shown = "".join(line for line in lines if not line.startswith("$ "))
    return shown, _printed_by(lambda: subprocess.run(["bash", "-ec", script], check=True))


def follow(page, gpu):
    module = sys.modules["reader"] = types.ModuleType("reader")
    for block in steps_of(page):
        if "save" in block.words:
            with Path(block.words["save"]).open("a", encoding="utf-8") as file:
                file.write(block.text)
        elif gpu or "gpu" not in block.words:
            shown, printed = _run_python(block, module) if block.language == "python" else _run_console(block)
            if shown != printed and not doctest.OutputChecker().check_output(
                shown, printed, doctest.ELLIPSIS
            ):
                sys.exit(f"{block.place} shows\n{shown}but prints\n{printed}")


def share_the_plugin_cache():
    """The cache is keyed by path, and `examples` is a link here. Other tests compile what it leads to."""
    compile_plugin = dlop.library.compile
    dlop.library.compile = lambda path, **options: compile_plugin(Path(path).resolve(), **options)


if __name__ == "__main__":
    share_the_plugin_cache()
    sys.stdout.reconfigure(line_buffering=True)
    sys.path[0] = ""  # as at Python's prompt
    for name in sys.argv[1:]:
        if name != "--gpu":
            follow(Path(name), "--gpu" in sys.argv)
