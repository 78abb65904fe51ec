"""What the headers offer is on purpose, and is in the manual."""

import re
import shutil

import cpp_names
import pytest
from toolchain import ROOT

INCLUDE = ROOT / "include"
PINNED = cpp_names.PINNED.read_text().split()


def quoted(*pages):
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    return " ".join(re.findall(r"`([^`\n]+)`", text))


def test_the_cpp_names_are_those_that_are_pinned():
    assert cpp_names.of_headers(INCLUDE) == PINNED


@pytest.mark.full
def test_a_name_is_seen_unless_it_is_private(tmp_path):
    header = shutil.copytree(INCLUDE, tmp_path / "include") / "dlop/host.hpp"
    with header.open("a") as file:
        file.write("""
            namespace dlop {
            namespace detail { template <class T> struct Hidden { int reached(); }; void unseen(); }
            using Alias = detail::Hidden<int>;
            template <class T> class New { int secret(); public: New(); int field, mine_; };
            }""")
    added = set(cpp_names.of_headers(header.parents[1])) - set(PINNED)
    assert added == {"dlop::Alias", "dlop::Alias::reached", "dlop::New", "dlop::New::field"}


def test_the_manual_has_each_cpp_name():
    words = set(re.findall(r"\w+", quoted(*ROOT.glob("docs/*.md"))))
    assert [name for name in PINNED if name.rpartition("::")[2] not in words] == []


def test_each_header_is_promised_or_says_that_it_is_private():
    promised = {word.rpartition("/")[2] for word in quoted(ROOT / "docs/abi.md").split()}
    for header in INCLUDE.rglob("*.h*"):
        is_private = "IWYU pragma: private" in header.read_text(encoding="utf-8")
        assert is_private != (header.name in promised), header
        if header.suffix == ".hpp":
            assert is_private != (header.relative_to(INCLUDE / "dlop").as_posix() in cpp_names.ENTRIES), (
                header
            )
