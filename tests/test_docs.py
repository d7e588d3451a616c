import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import fastcmv as fc

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
CODE = {
    name: blocks
    for name, page in sorted(PAGES.items())
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}


@pytest.mark.parametrize("name", CODE)
def test_the_code_of_a_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    exec(compile("\n".join(CODE[name]), name, "exec"), {"__name__": "page"})
    plt.close("all")


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES.values()
        for target in re.findall(r"\]\((?!http|#)([^)#\s]+)[^)]*\)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_reference_names_all_that_is_exported():
    reference = PAGES["reference.md"].read_text("utf-8")
    assert [name for name in fc.__all__ if f"`{name}`" not in reference] == []
