"""The examples in the README, the manual and the docstrings give the results that they show."""

import csv
import doctest
import importlib
import io
import re
import shlex
from contextlib import redirect_stdout
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pytest

from torchstab.recipes import cli

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").glob("*.md"))
EVERY_PAGE = [ROOT / "README.md", *MANUAL]
TRAIN_PAGE = ROOT / "docs" / "train.md"
PAGES = [page for page in MANUAL if "```python" in page.read_text() and page != TRAIN_PAGE]
LANGUAGES = {"python", "console", "text", "bash", "sh"}
WITH_DOCTESTS = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "torchstab").rglob("*.py"))
    if ">>> " in path.read_text()
]
EXAMPLE = re.compile(
    r"^```(python|console)\n(.*?)^```\n(?:\s*```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE
)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?%?"
SLOW = [pytest.mark.slow, pytest.mark.timeout(1200)]
MARKS = {"huggingface.md": SLOW, "libraries.md": [*SLOW, pytest.mark.libraries]}


def agrees(printed, shown, compare_numbers=True):
    """The same words, and numbers within one unit of their last digit, but counts exactly.

    In what is shown, `...` stands for any text, and lines may be wrapped.
    """
    parts = re.split(rf"({NUMBER}|\.\.\.|\s+)", shown.strip())
    patterns, numbers = [], []
    for part in parts:
        if re.fullmatch(NUMBER, part):
            numbers.append(part)
            patterns.append(f"({NUMBER})")
        else:
            patterns.append(
                ".*?" if part == "..." else r"\s+" if part.isspace() else re.escape(part)
            )
    found = re.fullmatch("".join(patterns), printed.strip(), re.DOTALL)
    return bool(found) and (not compare_numbers or all(map(is_close, found.groups(), numbers)))


def is_close(printed, shown):
    if re.fullmatch(r"-?\d+", shown) or printed.endswith("%") != shown.endswith("%"):
        return printed == shown
    found, expected = (Decimal(number.removesuffix("%")) for number in (printed, shown))
    return abs(found - expected) <= Decimal(10) ** expected.as_tuple().exponent


def run_python(code, namespace):
    """What the code itself prints, without Lightning's progress."""
    printed = []
    namespace["print"] = lambda *parts: printed.append(" ".join(map(str, parts)))
    exec(code, namespace)
    return "\n".join(printed)


def run_command(command):
    words = shlex.split(command.replace("\\\n", ""))
    assert words[0] == "torchstab"
    with (
        mock.patch("sys.argv", words),
        redirect_stdout(io.StringIO()) as printed,
        pytest.raises(SystemExit) as exit_,
    ):
        cli.main()
    assert not exit_.value.code
    return printed.getvalue()


def run_examples(page, namespace, exact_commands=True):
    """Return how many of the page's examples have a result that was checked."""
    checked = 0
    for language, code, shown in EXAMPLE.findall(page.read_text()):
        if language == "python":
            results = [(run_python(compile(code, page.name, "exec"), namespace), shown)]
        else:
            results = [(run_command(command), shown) for command, shown in COMMAND.findall(code)]
        for printed, shown in results:
            is_right = not shown or agrees(printed, shown, exact_commands or language == "python")
            assert is_right, f"It printed:\n{printed}\nand not:\n{shown}"
            checked += bool(shown) or "assert " in code
    return checked


def require_the_question_set():
    remedy = "Run `pip install nltk && python -m nltk.downloader qc`."
    nltk = pytest.importorskip("nltk", reason=f"nltk is not installed. {remedy}")
    try:
        nltk.corpus.qc.ensure_loaded()
    except LookupError:
        pytest.skip(f"nltk lacks the question set. {remedy}")


@pytest.fixture(autouse=True)
def in_a_clean_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets them.
        monkeypatch.setenv(name, "0")


@pytest.mark.parametrize(
    ("printed", "shown", "expected"),
    [
        ("accuracy 0.73", "accuracy 0.74", True),
        ("accuracy 0.72", "accuracy 0.74", False),
        ("loss 0.74", "accuracy 0.74", False),
        ("epoch 17", "epoch 18", False),
        ("84%", "83%", True),
        ("85%", "83%", False),
        ("88.2%", "88.0%", False),
        ("one\ntwo 2\nthree", "...\ntwo\n  2\n...", True),
        ("one\ntwo 3\nthree", "...\ntwo 2\n...", False),
        ("one two", "one", False),
    ],
)
def test_outputs_are_compared_to_their_last_digit(printed, shown, expected):
    assert agrees(printed, shown) == expected


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.name)
def test_a_page_has_only_code_that_runs_and_fits(page):
    text = page.read_text()
    assert set(re.findall(r"^```(\w+)", text, re.MULTILINE)) <= LANGUAGES
    for language, code, _ in EXAMPLE.findall(text):
        assert language != "python" or [line for line in code.split("\n") if len(line) > 88] == []


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=MARKS.get(page.name, ())) for page in PAGES]
)
def test_a_pages_examples_give_what_it_shows(page):
    if page.name == "huggingface.md":
        require_the_question_set()
    assert run_examples(page, {"__name__": "__main__"}) > 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_train_tutorial_finds_its_misplaced_files_and_classifies_new_ones():
    """Its commands' figures differ between processors, so their words and conclusions count."""
    assert run_examples(TRAIN_PAGE, {}, exact_commands=False) > 0
    examples, predictions = (
        list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))
        for path in ("runs/train/version_0/examples.csv", "predictions.csv")
    )
    flagged = {row["file"] for row in examples if row["is_label_issue"] == "True"}
    assert flagged >= {"dress/bag_0.png", "bag/sneaker_0.png", "sneaker/trouser_0.png"}
    assert len(flagged) <= 10
    truth = [(Path(row["file"]).parent.name, row) for row in predictions]
    assert len(truth) == 160
    assert sum(name == row["predicted"] for name, row in truth) >= 0.8 * 160
    # Two standard errors below the 90% that the sets promise.
    assert sum(name in row["set"].split("|") for name, row in truth) >= 0.85 * 160


def test_the_readmes_example_stops_a_run_and_audits_it():
    from tests.callbacks.projects import Net, Points, seed_all, shuffled

    seed_all()
    namespace = {"model": Net(), "loader": shuffled(Points(range(120)), batch_size=30)}
    run_examples(ROOT / "README.md", namespace)
    assert namespace["trainer"].current_epoch < 100, namespace["stopping"].reason
    assert len(namespace["audit"].examples()) == 120
    assert namespace["monitor"].history["stability/parameter_distance"][-1][1] > 0


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert (failed, attempted > 0) == (0, True)
