"""The report page, in a real browser."""

import json

import pytest

from tests.dashboard.reports import MARKUP, Files, audited, monitored
from torchstab.dashboard.page import MAX_PICTURES, MAX_ROWS, in_notebook, render
from torchstab.dashboard.report import SHOWN_EXAMPLES
from torchstab.dashboard.summary import as_dict

pytestmark = pytest.mark.xdist_group("page")


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    """At phone width, with markup in names, classes, text and notes."""
    report = audited(dataset=Files(200, is_text=True), notes=[MARKUP])
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_text(render(report, all_examples=True), encoding="utf-8")
    opened = browser.new_page(viewport={"width": 360, "height": 700})
    opened.trouble = []
    opened.on("pageerror", lambda error: opened.trouble.append(error))
    opened.on("request", lambda r: r.url == path.as_uri() or opened.trouble.append(r.url))
    opened.goto(path.as_uri())
    return opened


def names(page):
    return page.locator("tbody td:first-child span").all_inner_texts()


def test_the_page_loads_nothing_and_fits_a_phone(page):
    assert page.trouble == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [600] * 3


def test_users_text_stays_text(page):
    assert page.title() == "torchstab: stable"
    assert page.locator("dd").last.inner_text() == MARKUP
    assert page.locator("td .text").first.inner_text().endswith(MARKUP)
    assert page.locator("dd b, td b").count() == 0


def test_the_table_sorts_and_filters(page):
    assert names(page) == [f"photos/{key}.png" for key in range(199, 149, -1)]
    page.get_by_role("button", name="Show more").click()
    assert len(names(page)) == 150
    page.get_by_role("button", name="example").click()
    assert names(page)[:11] == [f"photos/{key}.png" for key in range(11)]
    for _ in range(2):
        page.get_by_role("button", name="memorization").click()
    assert names(page)[0] == f"photos/{audited().audit.examples['memorization'].idxmax()}.png"
    page.get_by_label("flagged only").check()
    assert set(names(page)) == {f"photos/{key}.png" for key in range(180, 200)}
    page.get_by_label("Filter").fill("NUMBER 185,")
    assert names(page) == ["photos/185.png"]


def test_two_reports_show_in_one_notebook(browser):
    notebook = browser.new_page()
    notebook.set_content(in_notebook(audited()) + in_notebook(audited(size=5, gap=0.7)))
    frames = [notebook.frame_locator(f"iframe >> nth={place}") for place in (0, 1)]
    assert [frame.get_by_role("status").inner_text() for frame in frames] == [
        "12 of 12 shown",
        "5 of 5 shown",
    ]


def test_the_page_that_is_written_unasked_reads_only_a_few_examples():
    dataset = Files(200, is_text=True)
    page = render(audited(dataset=dataset), all_examples=False, pictures={})
    assert page.count("text number") == next(dataset.reads) == SHOWN_EXAMPLES


@pytest.mark.parametrize("is_text", [False, True])
def test_show_data_false_keeps_examples_names_and_labels_out(is_text):
    dataset = Files(200, is_text)
    report, monitor = audited(dataset=dataset, show_data=False), monitored(floor=0.1)
    report.history |= monitor.history
    report.monitor = monitor.monitor
    output = render(report, all_examples=True, pictures={}) + json.dumps(as_dict(report))
    assert next(dataset.reads) == 0
    assert not [word for word in ("photos/", "iVBOR", "dog") if word in output]


@pytest.mark.slow
def test_a_million_examples_make_a_small_page(browser):
    dataset = Files(1_000_000)
    html = render(audited(1_000_000, dataset=dataset), all_examples=True)
    assert len(html) < 3_000_000
    assert next(dataset.reads) == MAX_PICTURES
    opened = browser.new_page()
    opened.set_content(html)
    assert opened.get_by_role("status").inner_text() == f"50 of {MAX_ROWS} shown"
    assert names(opened)[0] == "photos/999999.png"
