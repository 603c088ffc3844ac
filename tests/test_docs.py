"""The examples in the README, the manual and the docstrings run."""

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


def run_examples(page, namespace):
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), namespace)
    return namespace


@pytest.fixture(autouse=True)
def in_a_clean_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets them.
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_without_error(page):
    assert len(run_examples(page, {"__name__": "__main__"})) > 2


def test_the_readmes_example_stops_a_run():
    from tests.callbacks.projects import Net, Points, seed_all, shuffled

    seed_all()
    found = run_examples(ROOT / "README.md", {"model": Net(), "loader": shuffled(Points())})
    assert found["trainer"].current_epoch < 100
    assert found["trainer"].callback_metrics["stability/parameter_distance"] > 0


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert (failed, attempted > 0) == (0, True)
