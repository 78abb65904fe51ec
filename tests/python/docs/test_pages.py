import subprocess
import sys

import manual
import pytest
from manual import ROOT, blocks_of, is_quoted, is_tutorial, steps_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG = {"substitute"}  # it downloads a model, and trains it


def readings(gpu):
    """A reference page is read after the tutorial of its name, and may use the files that it left."""
    by_name = {}
    for page in sorted(filter(steps_of, PAGES), key=is_tutorial, reverse=True):
        by_name.setdefault(page.stem, []).append(page)
    for name, pages in by_name.items():
        if not gpu or any("gpu" in block.words for page in pages for block in steps_of(page)):
            yield pytest.param(pages, id=name, marks=[pytest.mark.full] * (name in LONG))


def read(folder, *arguments):
    (folder / "examples").symlink_to(ROOT / "examples")
    command = [sys.executable, manual.__file__, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("arguments", list(readings(gpu=False)))
def test_a_reader_sees_what_the_page_shows(arguments, tmp_path):
    done = read(tmp_path, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("pages", list(readings(gpu=True)))
def test_a_reader_with_a_gpu_sees_the_rest(pages, tmp_path):
    done = read(tmp_path, *pages, "--gpu")
    assert done.returncode == 0, done.stdout + done.stderr


def test_quoted_code_is_in_its_file():
    quotes = [block for page in PAGES for block in blocks_of(page) if "from" in block.words]
    assert quotes
    assert [block.place for block in quotes if not is_quoted(block)] == []


def test_no_block_of_a_tutorial_goes_unchecked():
    for page in filter(is_tutorial, PAGES):
        steps = steps_of(page)
        for block in blocks_of(page):
            excused = "skip" in block.words and page.parent.name != "tutorials"
            assert block in steps or "from" in block.words or excused, block.place


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n", "page.md:1 shows\n3\nbut prints\n2\n"),
        ("```python\nprint('not shown')\n```\n", "but prints\nnot shown\n"),
        ("```python\nassert 1 > 2\n```\n", "AssertionError"),
        ("```c save=a.c\nx\n```\n\n```console\n$ cat a.c\ny\n```\n", "page.md:5 shows\ny\nbut prints\nx\n"),
        ("```console\n$ false\n$ true\n```\n", "non-zero exit status 1"),
        ("```python\ndlop.seed(0)\n```\n", "name 'dlop' is not defined"),
        ("```python from=examples/kv_cache/generate.py\nnp.ones(1)\n```\n", "name 'np' is not defined"),
        ("```python skpi\n```\n", "a block's words are"),
    ],
)
def test_a_page_that_is_not_true_fails(text, complaint, tmp_path):
    page = tmp_path / "tutorials/page.md"
    page.parent.mkdir()
    page.write_text(text)
    done = read(tmp_path, page)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_a_quote_that_has_drifted_is_seen():
    quote = manual.Block("", "cpp", {"from": "examples/axpy/axpy.cpp"}, "float* zs = z.data<float>();\n")
    assert is_quoted(quote)
    quote.text = quote.text.replace("zs", "z")
    assert not is_quoted(quote)
