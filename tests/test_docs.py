import dataclasses
import inspect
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
@pytest.mark.slow
def test_the_code_of_a_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    exec(compile("\n".join(CODE[name]), name, "exec"), {"__name__": "page"})
    plt.close("all")


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    links = [
        (page.parent / target if target else page, anchor)
        for page in PAGES.values()
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
        )
    ]
    assert links
    assert [file for file, _ in links if not file.exists()] == []
    assert [
        (file, anchor) for file, anchor in links if anchor and anchor not in anchors(file)
    ] == []


def test_the_reference_names_every_export_option_and_field():
    modules = (fc, fc.clusters, fc.kernels, fc.logpdf, fc.models, fc.plot, fc.studies)
    names = [name for module in modules for name in module.__all__]
    for function in (fc.run_filter, fc.simulate):
        parameters = inspect.signature(function).parameters.values()
        names += [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
    names += [field.name for field in dataclasses.fields(fc.Result)]
    reference = PAGES["reference.md"].read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in reference] == []
