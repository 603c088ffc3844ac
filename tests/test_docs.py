"""The examples in the README, the manual and the docstrings give the results that they show."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [page for page in sorted((ROOT / "docs").glob("*.md")) if "```python" in page.read_text()]
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "torchstab").rglob("*.py"))
    if ">>> " in path.read_text()
]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")


def assert_printed(printed, shown):
    """The same words, and numbers as close as another processor's rounding leaves them."""
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split()
    found, expected = ([float(n) for n in NUMBER.findall(text)] for text in (printed, shown))
    assert found == pytest.approx(expected, rel=0.05, abs=0.02)


def run_examples(page, namespace):
    """Return how many of the page's examples have a result that was checked."""
    checked = 0
    for code, shown in EXAMPLE.findall(page.read_text()):
        printed = []
        namespace["print"] = lambda *parts, to=printed: to.append(" ".join(map(str, parts)))
        exec(compile(code, page.name, "exec"), namespace)
        if shown:
            assert_printed("\n".join(printed), shown)
        checked += bool(shown) or "assert " in code
    return checked


@pytest.fixture(autouse=True)
def in_a_clean_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets them.
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_give_what_it_shows(page):
    assert run_examples(page, {"__name__": "__main__"}) > 0


def test_the_readmes_example_stops_a_run_and_audits_it():
    from tests.callbacks.projects import Net, Points, seed_all, shuffled

    seed_all()
    namespace = {"model": Net(), "loader": shuffled(Points(range(120)), batch_size=30)}
    run_examples(ROOT / "README.md", namespace)
    assert namespace["trainer"].current_epoch < 100
    assert len(namespace["audit"].examples()) == 120


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert (failed, attempted > 0) == (0, True)
