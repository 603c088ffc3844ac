"""The report page, in a real browser."""

import io
import json

import numpy as np
import PIL.Image
import pytest
import torch
from playwright.sync_api import expect
from sklearn.metrics import confusion_matrix
from torch.utils.data import TensorDataset

from tests.dashboard.reports import MARKUP, Files, audited, gallery_of, monitored, skilled
from torchstab.answers.task import Task
from torchstab.dashboard.figures import figures
from torchstab.dashboard.page import MAX_FLAGGED_PICTURES, MAX_FLAGGED_ROWS, in_notebook, render
from torchstab.dashboard.report import SHOWN_EXAMPLES
from torchstab.dashboard.summary import as_dict

pytestmark = pytest.mark.xdist_group("page")


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    """At phone width, with markup in names, classes, text and notes."""
    report = skilled(dataset=Files(200, is_text=True), notes=[MARKUP])
    report.audit.examples["label_score"] **= 3
    path = tmp_path_factory.mktemp("page") / "report.html"
    path.write_text(render(report, all_examples=True), encoding="utf-8")
    opened = browser.new_page(viewport={"width": 360, "height": 700})
    opened.trouble = []
    opened.on("pageerror", lambda error: opened.trouble.append(error))
    opened.on("request", lambda r: r.url == path.as_uri() or opened.trouble.append(r.url))
    opened.goto(path.as_uri())
    return opened


def names(page):
    return page.locator("#examples td:first-child span").all_inner_texts()


def cells(page, table):
    return [
        row.locator("th, td").all_inner_texts() for row in page.locator(f"{table} tbody tr").all()
    ]


@pytest.fixture
def show(browser):
    opened = browser.new_page()

    def show(report, all_examples=True, pictures=None):
        opened.set_content(render(report, all_examples, pictures or {}))
        return opened

    yield show
    opened.close()


def test_the_page_loads_nothing_and_fits_a_phone(page):
    assert page.trouble == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    score = page.get_by_text("1.3e-7").or_(page.get_by_text("1.2e-7")).bounding_box()
    assert score["x"] + score["width"] <= 360
    assert (
        page.evaluate(
            "[...document.querySelectorAll('main img')].map((image) => image.naturalWidth)"
        )
        == [600] * 3
    )


def test_users_text_stays_text(page):
    assert page.title() == "torchstab: stable"
    assert page.locator("aside dd").last.inner_text() == MARKUP
    assert page.locator("td .text").first.inner_text().endswith(MARKUP)
    assert page.locator("dd b, th b, #examples b").count() == 0


def test_the_table_sorts_and_filters(page):
    assert names(page) == [f"photos/{key}.png" for key in range(199, 179, -1)]
    page.get_by_role("button", name="Show more").click()
    assert len(names(page)) == 120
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
        "20 of 20 shown",
        "5 of 5 shown",
    ]


def test_the_page_leads_with_the_estimates_and_has_the_classes(page):
    assert cells(page, "#estimates")[:2] == [
        ["accuracy", "80.0%", "75.0% to 85.0%", "33.3%"],
        ["baseline's log loss removed", "60.0%", "55.0% to 65.0%", ""],
    ]
    assert [row[0] for row in cells(page, "#classes")] == ["cat", "dog", MARKUP]
    table = audited().audit.examples
    counts = [[int(n.replace("·", "0")) for n in row[1:]] for row in cells(page, "#confusion")]
    assert counts == confusion_matrix(table["label"], table["predicted"]).tolist()


def test_the_filter_holds_after_back(page):
    page.get_by_label("Filter").fill("number 185,")
    page.goto("about:blank")
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("number 185,")
    expect(page.get_by_role("status")).to_have_text("1 of 1 shown")


def test_a_dark_page_is_dark(page):
    page.emulate_media(color_scheme="dark")
    corner = PIL.Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((1, 1))
    assert corner < 50


def test_the_page_in_the_logs_lists_every_flagged_example_and_reads_only_a_few(show):
    dataset = Files(200, is_text=True)
    report = audited(dataset=dataset)
    report.audit.conflicts = [[0, 1]]
    page = show(report, all_examples=False)
    listed = [f"photos/{key}.png" if key >= 188 else f"#{key}" for key in range(199, 179, -1)]
    assert names(page) == listed
    assert cells(page, "#examples")[-1][:4] == ["#180", "", "", "0.100"]
    assert next(dataset.reads) == SHOWN_EXAMPLES
    assert "photos/187" not in page.content()
    assert "photos/0.png" not in page.content()


def test_flagged_examples_come_first_in_each_limit_and_the_page_states_it(show, monkeypatch):
    for name, limit in {"MAX_ROWS": 30, "MAX_PICTURES": 5, "MAX_FLAGGED_PICTURES": 15}.items():
        monkeypatch.setattr(f"torchstab.dashboard.page.{name}", limit)
    report = audited()
    report.audit.examples.loc[:100, "label_score"] = 0.0
    page = show(report)
    assert names(page) == [f"photos/{key}.png" for key in range(199, 179, -1)]
    assert page.locator("#examples img").count() == 15
    limits = page.locator("#limits").inner_text()
    assert "The 30 most suspect of 200 examples are listed, with all 20 flagged ones." in limits
    assert "Only the first 15 come with their picture" in limits
    page.locator("#examples img").first.click()
    assert page.locator("dialog img").bounding_box()["width"] > 400


def test_a_regression_row_has_its_target_and_its_prediction_and_asks_for_show(show):
    report = audited(dataset=TensorDataset(torch.zeros(200, 20)))
    audit, prices = report.audit, 1000.5 * np.arange(200)
    audit.task, audit.class_names = Task.REGRESSION, None
    audit.examples["label"], audit.examples["predicted"] = 10 * prices, prices
    page = show(report)
    assert cells(page, "#examples")[0][1:3] == ["1,990,995", "199,100"]
    assert "Pass show=" in page.locator("#limits").inner_text()
    flagged = figures(report)["predictions"].axes[0].lines[1].get_xydata()
    assert flagged.tolist() == audit.examples[["label", "predicted"]][180:].to_numpy().tolist()


def test_the_filter_searches_the_whole_text_that_show_gives(show):
    report = audited()
    report.audit.gallery = gallery_of(Files(200), lambda index: f"{'word ' * 500}end{index}.")
    page = show(report)
    page.get_by_label("Filter").fill("end42.")
    assert names(page) == ["photos/42.png"]
    assert "show=" not in page.locator("#limits").inner_text()


def test_related_examples_and_copies_that_disagree_are_shown(show):
    report = audited()
    report.audit.conflicts = [[3, 4]]
    report.audit.examples["related"] = [*range(3), 3, 3, *range(5, 197), 9, 9, 9]
    conflicts, related = show(report).locator("details").all()
    assert conflicts.locator("figcaption").all_inner_texts() == [
        "photos/3.png cat",
        "photos/4.png dog",
    ]
    related.locator("summary").click()
    shown = [
        [int(name[7:-4]) for name in cards.locator("b").all_inner_texts()]
        for cards in related.locator(".cards").all()
    ]
    assert shown == [[9, 197, 198, 199], [3, 4]]


@pytest.mark.parametrize("is_text", [False, True])
def test_show_data_false_keeps_examples_names_and_labels_out(is_text):
    dataset = Files(200, is_text)
    report, monitor = (
        skilled(dataset=dataset, recalls=(1, 0, 1), show_data=False),
        monitored(floor=0.1),
    )
    report.history |= monitor.history
    report.monitor, report.audit.conflicts = monitor.monitor, [[0, 1]]
    report.audit.estimates["recall/dog"] = report.audit.estimates["accuracy"]
    output = render(report, all_examples=True, pictures={}) + json.dumps(as_dict(report))
    assert next(dataset.reads) == 0
    assert not [word for word in ("photos/", "iVBOR", "dog") if word in output]


@pytest.mark.slow
def test_a_million_examples_make_a_page_that_opens(browser):
    dataset = Files(1_000_000)
    html = render(audited(1_000_000, dataset=dataset), all_examples=True)
    assert len(html) < 10_000_000
    assert next(dataset.reads) == MAX_FLAGGED_PICTURES
    opened = browser.new_page()
    opened.set_content(html)
    assert opened.get_by_role("status").inner_text() == f"20 of {MAX_FLAGGED_ROWS:,} shown"
    assert names(opened)[0] == "photos/999999.png"
