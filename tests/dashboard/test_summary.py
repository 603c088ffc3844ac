import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dashboard.reports import audited, curve, monitored, skilled, stopped
from torchstab import tags
from torchstab.answers.estimates import Estimate
from torchstab.dashboard.report import Ending, Report
from torchstab.dashboard.results import final_readings
from torchstab.dashboard.summary import as_dict, summary_text


@pytest.mark.parametrize(
    ("gap", "reach", "verdict"),
    [
        (0.1, 0.05, "Stable"),
        (0.3, 0.05, "Fairly stable"),
        (0.7, 0.05, "Not stable"),
        (0.1, 0.6, "No clear verdict"),
        (0.3, 0.4, "No clear verdict"),
    ],
)
def test_the_summary_opens_with_a_verdict_and_both_losses(gap, reach, verdict):
    first = summary_text(audited(gap=gap, reach=reach)).splitlines()[0]
    assert first.startswith(f"{verdict}: ")
    assert first.endswith(f"1.00 held out and {1 - gap:.3f} in training.")


@pytest.mark.parametrize(
    ("heldout", "trained", "opening", "verdict"),
    [
        (0.6, 0.63, "Beats the baseline: 60% less", "stable"),
        (0.6, 0.8, "Beats the baseline: 60% less", "fairly stable"),
        (0.3, 0.9, "Beats the baseline: 30% less", "not stable"),
        (
            0.02,
            0.02,
            "Not clearly better than the baseline: 2% less",
            "no better than the baseline",
        ),
        (-0.1, 0.9, "No better than the baseline: 10% more", "no better than the baseline"),
    ],
)
def test_the_verdict_leads_with_the_baseline(heldout, trained, opening, verdict):
    found = as_dict(skilled(heldout, trained))
    first = found["summary"].splitlines()[0]
    assert first.startswith(f"{opening} log loss; accuracy 80.0% against 33.3%.")
    assert found["verdict"] == verdict
    assert (f". {verdict.capitalize()}: " in first) == opening.startswith("Beats")


def test_stability_is_judged_by_the_paired_error_where_that_is_known():
    report = skilled(0.4, 0.42, reach=0.2)
    assert as_dict(report)["verdict"] == "unclear"
    report.audit.estimates |= {"loss": Estimate(1, 0.8, 1.2, 0.1), "gap": Estimate(0, 0, 0, 0.02)}
    assert as_dict(report)["verdict"] == "stable"


def test_the_verdict_names_a_class_that_is_never_found_and_each_figure():
    report = skilled(recalls=(0.9, 0, 0.7))
    report.audit.titles = {"accuracy": "share of tokens right"}
    first, second = summary_text(report).splitlines()[:2]
    assert "It finds no example of class dog." in first
    assert "only 5% of class cat, and few of 1 more." in summary_text(
        skilled(recalls=(0.05, 1, 0.1))
    )
    assert "share of tokens right 80.0% (75.0% to 85.0%; baseline 33.3%)" in second


def test_a_negative_gap_is_not_called_a_gain():
    assert "does not lower its loss on average" in summary_text(audited(gap=0.0))


def test_a_layer_reads_as_it_does_in_tensorboard():
    assert "first (0.0500)" in summary_text(monitored())


def test_a_program_can_put_the_advice_in_its_own_words():
    report = monitored(wording={"chaos_floor=True": "--chaos-floor"})
    assert "more than noise, pass --chaos-floor." in summary_text(report)


def test_every_figure_is_of_the_kept_step():
    report = stopped()
    assert "changed by more than 0.300; their mean loss is 1.00." in summary_text(report)
    assert as_dict(report)["monitor"]["distance"] == 3
    final = final_readings(report)
    assert [final[f"final/{name}"] for name in ("max_loss_change", "gap")] == [0.3, 0.4]
    assert final["final/train_loss"] + final["final/gap"] == pytest.approx(1.4)


def test_readings_of_another_step_say_so_and_are_not_final():
    report = stopped(kept_step=25)
    assert "are of step 19, not of the final weights" in summary_text(report)
    assert "final/parameter_distance" not in final_readings(report)


def test_the_last_readings_of_a_lost_shadow_are_not_final():
    report = monitored()
    report.monitor.is_lost = True
    assert summary_text(report).startswith("No verdict")
    assert final_readings(report).keys() == {"final/train_loss"}


@pytest.mark.parametrize("make", [monitored, stopped, audited])
@pytest.mark.parametrize(
    ("loss", "verdict"),
    [(math.nan, "went NaN"), (math.inf, "went NaN"), (50, "exploded"), (2.29, "did not learn")],
)
def test_a_broken_run_has_no_stability_to_be_ranked_by(make, loss, verdict):
    report = make(final_loss=loss)
    assert as_dict(report)["verdict"] == verdict
    assert summary_text(report).startswith("Training ")
    allowed = {"train_loss", "heldout_loss", "accuracy", "best_score"}
    assert {tag.removeprefix("final/") for tag in final_readings(report)} <= allowed


@pytest.mark.parametrize(
    ("floor", "words", "affected"),
    [(None, "chaos_floor=True", []), (2, "only noise", []), (0.5, "above the chaos floor", [49])],
)
def test_examples_count_as_affected_only_above_the_floor(floor, words, affected):
    report = monitored(floor=floor)
    assert words in summary_text(report)
    assert [each["key"] for each in as_dict(report)["monitor"]["most_affected"]] == affected


def test_the_swapped_example_is_a_finding_only_if_it_stands_out_from_the_probe():
    assert "leans on photos/3.png" in summary_text(monitored(rise=0.9))
    assert "leans on" not in summary_text(monitored(rise=0.4))


def test_a_noise_floor_that_ended_earlier_is_not_quoted():
    report = monitored()
    report.history[tags.NOISE_FLOOR] = curve(1e-6)
    assert "Kernel noise" not in summary_text(report)
    report.history[tags.NOISE_FLOOR] = curve(1, 1, 1, 1, 0.125)
    assert "Kernel noise alone moved them by 0.125" in summary_text(report)


def test_a_run_that_broke_off_says_so():
    assert "interrupted after step 49" in summary_text(monitored(ending=Ending.INTERRUPTED))
    assert "(OSError: full)" in summary_text(audited(ending=Ending.FAILED, error="OSError: full"))
    assert summary_text(Report()) == "No verdict: there are no readings yet."


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.floats(), min_size=3, max_size=3), st.data())
def test_any_readings_give_strict_json(numbers, data):
    report = stopped(floor=0.1, initial_loss=numbers[0], final_loss=numbers[1])
    tag = data.draw(st.sampled_from(sorted(report.history)))
    report.history[tag] = curve(*[numbers[2]] * data.draw(st.integers(0, 5)))
    found = as_dict(report)
    assert json.loads(json.dumps(found, allow_nan=False)) == found


def test_what_was_observed_is_said_once():
    report = audited(observations=["The label is batch[1]."] * 2)
    assert "Observed: The label is batch[1].\n" in summary_text(report)
    assert as_dict(report)["observations"] == ["The label is batch[1]."]
