"""The manual's `python` blocks run on two ranks, and its links lead somewhere."""

import contextlib
import re
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.integrations.common import batch, llama, run_isolated

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SNIPPETS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


def _run(code, folder):
    with contextlib.chdir(folder):
        exec(code, {"model": llama(), "batch": batch(0, dist.get_rank())})


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_runs(name, tmp_path):
    run_isolated(_run, SNIPPETS[name], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
