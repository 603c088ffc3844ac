import matplotlib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from tests.dashboard.reports import Files, audited, curve, monitored, stopped
from torchstab import tags
from torchstab.answers.task import Task
from torchstab.dashboard import canvas
from torchstab.dashboard.figures import figures, pictures


def test_the_stop_is_marked_on_the_curve_that_the_rule_judged_by():
    report = stopped()
    lines = {line.get_label(): line for line in figures(report)["tradeoff"].axes[0].lines}
    assert lines["calibrated loss"].get_xydata().tolist() == [
        list(point) for point in report.history[tags.SCORE]
    ]
    assert lines["chosen: epoch 2"].get_xydata().tolist() == [[29, 1.2]]


def test_the_audit_has_its_bands_its_spread_and_its_suspects_by_name():
    drawn = figures(audited())
    assert list(drawn) == ["estimates", "gap", "memorization", "suspects"]
    band = drawn["estimates"].axes[0].collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 49, 1]) == {0.75, 0.85}
    counts = [patch.get_data().values.sum() for patch in drawn["memorization"].axes[0].patches]
    assert counts == [200, 20]
    assert drawn["suspects"].texts[1].get_text().startswith("199.png\ndog\n→ ")
    assert "suspects" not in figures(audited(dataset=Files(200, is_text=True)))


def test_long_layer_names_push_no_text_off_the_figure():
    report = monitored()
    report.history[f"{tags.LAYERS}encoder.layers.11.self_attention.output"] = curve(*[1.234e-5] * 5)
    figure = figures(report)["layers"]
    FigureCanvasAgg(figure).draw()
    labels = [*figure.texts, *(t for axes in figure.axes for t in axes.get_yticklabels())]
    for text in labels:
        assert isinstance(text, Text)
        assert 0 <= text.get_window_extent().x0 <= text.get_window_extent().x1 <= canvas.PIXELS[0]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.floats(-12, 6), st.floats(0.001, 15))
def test_a_logarithmic_axis_has_two_to_six_ticks(start, length):
    axes = canvas.new_figure().add_subplot(yscale="log", ylim=(10**start, 10 ** (start + length)))
    canvas.log_ticks(axes.yaxis)
    assert 2 <= len({label.get_text() for label in axes.get_yticklabels()}) <= 6


@pytest.mark.filterwarnings("error")
def test_the_users_style_neither_changes_our_figures_nor_is_changed():
    report = monitored()
    report.history[f"{tags.LAYERS}層"] = curve(1, 2, 3, 4, 5)
    ours = pictures(report, with_examples=False)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.facecolor": "red"}):
        assert pictures(report, with_examples=False) == ours
        assert matplotlib.rcParams["font.size"] == 30


def test_one_layer_gets_no_figure_and_one_check_gets_a_visible_one():
    report = monitored()
    report.history = {tag: points[:1] for tag, points in report.history.items()}
    edges = figures(report)["layers"].axes[0].collections[0].get_coordinates()[0, :, 0]
    assert edges.tolist() == [-1, 9]
    del report.history[f"{tags.LAYERS}first"]
    assert "layers" not in figures(report)


def test_examples_that_no_fold_holds_out_are_not_drawn():
    report = audited(size=10)
    table, report.audit.task = report.audit.examples, Task.REGRESSION
    table["fold"] = [-1] * 8 + [0, 1]
    table["label"] = table["predicted"] = [()] * 8 + [(1.0, 2.0), (3.0, 4.0)]
    dots = figures(report)["predictions"].axes[0].lines[:2]
    assert [line.get_xdata().tolist() for line in dots] == [[1, 2], [3, 4]]
