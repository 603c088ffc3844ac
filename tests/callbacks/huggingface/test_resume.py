"""`resume_from_checkpoint` goes on as if the run had never been broken off."""

from pathlib import Path

import pytest
import transformers as tf

from tests.callbacks.huggingface.projects import Project, assert_same_weights
from tests.callbacks.huggingface.setups import MODELS, SETTINGS
from torchstab import Audit, Monitor, StabilityWarning, Stopping, Swap

pytestmark = [
    pytest.mark.filterwarnings("error::torchstab.StabilityWarning"),
    pytest.mark.filterwarnings("ignore:The held-out loss only tracks"),
]

SAVING = {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 3}


def studies():
    return Monitor(Swap(17, 6)), Stopping(patience=100)


def all_studies():
    return *studies(), Audit(folds=2)


@pytest.mark.parametrize(
    ("project", "step"),
    [
        pytest.param(Project(), 6, id="at_an_epochs_end", marks=pytest.mark.slow),
        pytest.param(MODELS["lora"], 8, id="inside_an_epoch"),
        pytest.param(Project(), 18, id="at_the_end", marks=pytest.mark.slow),
        pytest.param(SETTINGS["accumulation"], 4, id="accumulation", marks=pytest.mark.slow),
        pytest.param(SETTINGS["plateau"], 8, id="plateau", marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_ends_as_the_whole_run_does(project, step):
    whole, resumed = studies(), studies()
    expected = project.train(*whole, folder="run", **SAVING)
    trainer = project.train(*resumed, resume=f"run/checkpoint-{step}", **SAVING)
    assert_same_weights(trainer.model, expected.model)
    for study, original in zip(resumed, whole, strict=True):
        assert study.history == original.history
        assert_same_weights(study.shadows[0], original.shadows[0])


def test_a_checkpoint_resumes_without_torchstab():
    expected = Project().train(Monitor(), folder="run", **SAVING)
    assert_same_weights(Project().train(resume="run/checkpoint-8", **SAVING).model, expected.model)


@pytest.mark.slow
def test_a_plain_checkpoint_resumes_with_a_warning():
    expected = Project().train(folder="run", **SAVING)
    with pytest.warns(StabilityWarning, match="holds no shadows"):
        trainer = Project().train(Monitor(), resume="run/checkpoint-8", **SAVING)
    assert_same_weights(trainer.model, expected.model)


@pytest.mark.slow
def test_a_run_that_was_stopped_takes_no_further_step():
    arguments = {"num_train_epochs": 12, "save_strategy": "epoch", "folder": "run"}
    first, second = (Stopping(patience=2, metric="loss", smooth=False) for _ in range(2))
    stopped = Project().train(first, **arguments)
    resumed = Project().build(second, **arguments)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == stopped.state.global_step < stopped.state.max_steps
    assert second.best_step == first.best_step
    assert_same_weights(resumed.model, stopped.model)


@pytest.mark.slow
@pytest.mark.parametrize("event", ["on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_on_sigterm_holds_shadows_that_are_in_step(event):
    def preempted_and_resumed(folder, make_studies, swap=None):
        arguments = {"num_train_epochs": 3, "folder": folder, "swap": swap}
        trainer = Project().build(*make_studies(), enable_jit_checkpoint=True, **arguments)
        callbacks = trainer.callback_handler.callbacks
        (manager,) = (c.jit_manager for c in callbacks if hasattr(c, "jit_manager"))

        def request(self, args, state, control, **_):
            manager.is_checkpoint_requested = state.global_step == 8

        callbacks.insert(0, type("Preempts", (tf.TrainerCallback,), {event: request})())
        trainer.train()
        resumed = make_studies()
        return Project().train(*resumed, resume=f"{folder}/checkpoint-8", **arguments), resumed

    _, (monitor,) = preempted_and_resumed("run", lambda: [Monitor(Swap(17, 6))])
    expected, _ = preempted_and_resumed("separate", list, Swap(17, 6))
    assert_same_weights(monitor.shadows[0], expected.model)


@pytest.mark.parametrize(
    ("version", "heldout_losses", "gaps"),
    [
        (2, [1.0069, 1.0044, 1.0478], [0.004345, 0.1761, 0.3204]),
        (3, [1.0517, 0.9857, 0.9747], [0.04915, 0.1573, 0.2473]),
    ],
)
def test_a_stored_checkpoint_of_each_format_resumes(version, heldout_losses, gaps):
    """Its release made it, by `Project().train(*all_studies(), **SAVING)`, and these figures."""
    monitor, stopping, audit = all_studies()
    stored = Path(__file__).parent / f"format_{version}"
    Project().train(monitor, stopping, audit, resume=stored, **SAVING | {"save_strategy": "no"})
    assert (monitor.hits, audit.hits, stopping.best_step) == ([3], [33, 33], 18)
    expected = {
        "stability/parameter_distance": [0.9704, 1.372, 1.475],
        "early_stopping/heldout_loss": heldout_losses,
        "audit/gap": gaps,
    }
    for tag, values in expected.items():
        found = dict(monitor.report().history[tag])
        assert [found[step] for step in (6, 12, 18)] == pytest.approx(values, rel=0.01)


def test_a_damaged_file_is_named():
    Project().train(Monitor(), folder="run", **SAVING)
    Path("run/checkpoint-8/torchstab.pt").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"checkpoint-8/torchstab\.pt cannot be read"):
        Project().train(Monitor(), resume="run/checkpoint-8", **SAVING)
