"""Every `python` block in the README and docs runs, a page's blocks in turn. A `py` block is a fragment."""

import re
import shlex
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext import cli
from megatron_ext.testing import run_on_ranks
from tests.helpers import ROOT, random_documents, write_corpus

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page):
    for seed, name in enumerate(("web", "code")):
        write_corpus(f"data/{name}", random_documents(400, seed, longest=300), eod_token=0)
    code = "\n".join(blocks(page, "python"))
    (names,) = run_on_ranks(lambda: exec(code, scope := {"__name__": "__main__"}) or list(scope), 1)
    assert "mx" in names


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "\n".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["megatron-ext"]:
            args = cli.parser_for(words[1]).parse_args(words[2:])
            if getattr(args, "script", None) == "pretrain":
                cli.parser_for("pretrain").parse_args(args.arguments)
    for target in re.findall(r"\]\((?!http)([^)#]+)", PAGES[page].read_text()):
        assert Path(PAGES[page].parent, target).exists(), target


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES.values())
    assert [name for name in mx.__all__ if name not in text] == []
