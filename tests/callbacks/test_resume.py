"""Checkpoints: a resumed monitored run is a resumed pair of plain runs."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.callbacks.projects import Project, assert_same_weights, distance, swapped_rows
from tests.callbacks.test_guarantees import SETUPS
from tests.callbacks.training_setups import Deterministic
from torchstab import StabilityWarning, Swap
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor

pytestmark = [
    pytest.mark.filterwarnings("error::torchstab.StabilityWarning"),
    pytest.mark.filterwarnings("ignore:The held-out loss only tracks"),
]
SWAP = Swap(17, 5)


def checkpoint(project, folder, *callbacks, step, by_step=False, **options):
    """Run past `step`, as a killed run does, and return the checkpoint saved at it."""
    saver = ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=step if by_step else None
    )
    project.fit(*callbacks, saver, enable_checkpointing=True, **options)
    return folder / f"step={step}.ckpt"


@pytest.mark.parametrize(
    ("name", "step", "by_step"),
    [
        ("augmentation", 12, False),
        ("augmentation", 2, True),
        ("augmentation", 12, True),
        ("ema_teacher", 8, True),
        ("plateau_on_validation", 24, False),
        ("validation_inside_epochs", 8, False),
        ("adamw_with_step_scheduler", 6, False),
        ("fp16_with_skipped_steps", 12, False),
        ("manual_with_two_optimizers", 24, False),
        ("finetuning", 12, False),
        ("unfrozen_later", 6, False),
        ("weight_averaging", 12, False),
        ("swa_with_batch_norm", 12, False),
        ("sgld", 12, False),
        ("nag", 12, False),
    ],
)
def test_readings_go_on_as_in_a_resumed_pair_of_plain_runs(tmp_path, name, step, by_step):
    project = SETUPS[name]

    def killed_and_resumed(folder, callbacks=list, **options):
        at = {"step": step, "by_step": by_step}
        path = checkpoint(project, tmp_path / folder, *callbacks(), **at, **options)
        # Up to torch 2.8, SWA's own scheduler stores a method.
        torch.load(path, weights_only=not name.startswith("swa") or torch.__version__ >= "2.9")
        added = callbacks()
        return project.fit(*added, ckpt_path=path, seed=1, **options).lightning_module, added

    def both():
        block = Swap(range(8), range(8, 16))
        stopping = StabilityEarlyStopping(block=block, restore_best=False, train_to_end=True)
        return [StabilityMonitor([SWAP, Swap(3, 3)]), stopping]

    main, (monitor, stopping) = killed_and_resumed("monitored", both)
    assert_same_weights(main, killed_and_resumed("plain")[0])
    assert_same_weights(monitor.shadows[1], main)
    for folder, callback in (("point", monitor), ("block", stopping)):
        separate, _ = killed_and_resumed(folder, rows=swapped_rows(callback.swaps[0]))
        assert_same_weights(callback.shadows[0], separate)


# Lightning does not save random state, so only a run that draws nothing repeats across a resume.
IN_ORDER = dataclasses.replace(SETUPS["in_order"], module=Deterministic)


def test_history_rule_and_best_weights_survive(tmp_path):
    def callbacks():
        return StabilityMonitor(chaos_floor=True), StabilityEarlyStopping(
            patience=4, metric="loss", smooth=False
        )

    whole, resumed = callbacks(), callbacks()
    expected = IN_ORDER.fit(*whole, max_epochs=30).lightning_module
    step = 6 * (whole[1].best_epoch + 3)
    path = checkpoint(IN_ORDER, tmp_path, *callbacks(), step=step, max_epochs=30)
    trainer = IN_ORDER.fit(*resumed, ckpt_path=path, max_epochs=30)
    assert [c.history for c in resumed] == [c.history for c in whole]
    assert resumed[1].reason == whole[1].reason
    assert_same_weights(trainer.lightning_module, expected)


@pytest.mark.parametrize(("patience", "max_epochs"), [(2, 30), (100, 12)])
def test_resuming_a_finished_run_only_restores(tmp_path, patience, max_epochs):
    first, again = (
        StabilityEarlyStopping(patience=patience, metric="loss", smooth=False) for _ in range(2)
    )
    saver = ModelCheckpoint(tmp_path)
    finished = IN_ORDER.fit(first, saver, enable_checkpointing=True, max_epochs=max_epochs)
    resumed = IN_ORDER.fit(again, ckpt_path=saver.best_model_path, max_epochs=max_epochs)
    assert first.best_epoch < finished.current_epoch - 1
    assert resumed.global_step == finished.global_step
    assert again.reason == first.reason
    assert_same_weights(resumed.lightning_module, finished.lightning_module)


@pytest.mark.parametrize("make", [lambda: StabilityAudit(2), lambda: StabilityMonitor(swaps=2)])
def test_a_finished_run_that_is_resumed_reports_what_it_did(tmp_path, make):
    first, again, loaded, saver = make(), make(), make(), ModelCheckpoint(tmp_path)
    Project().fit(first, saver, enable_checkpointing=True, max_epochs=2)
    Project().fit(again, ckpt_path=saver.best_model_path, max_epochs=2)
    loaded.load_state_dict(first.state_dict())
    assert "never met" not in again.summary()
    headlines = {each.summary().splitlines()[0] for each in (first, again, loaded)}
    assert len(headlines) == 1
    findings = [each.study.report().audit or each.study.report().monitor for each in (first, again)]
    key = first.swaps[0].indices[0]
    assert findings[1].gallery[key].text == findings[0].gallery[key].text is not None


@pytest.mark.parametrize(
    ("saved_with", "message"),
    [(list, "holds no shadows"), (lambda: [StabilityMonitor(Swap(1, 2))], "other swaps")],
)
def test_resuming_without_these_shadows_says_what_the_readings_mean(tmp_path, saved_with, message):
    project = Project()
    path = checkpoint(project, tmp_path, *saved_with(), step=6)
    monitor = StabilityMonitor(SWAP)
    with pytest.warns(StabilityWarning, match=f"{message}.*from here on"):
        main = project.fit(monitor, ckpt_path=path).lightning_module
    separate = project.fit(ckpt_path=path, rows=swapped_rows(SWAP)).lightning_module
    points = monitor.history["stability/parameter_distance"]
    assert points[0][0] >= 6
    assert points[-1][1] == pytest.approx(distance(main, separate), rel=1e-5)


def test_a_checkpoint_loads_without_torchstab(tmp_path):
    path = checkpoint(Project(), tmp_path, StabilityMonitor(), StabilityEarlyStopping(), step=6)
    script = "import sys, torch; sys.modules['torchstab'] = None; torch.load(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        StabilityMonitor().load_state_dict({"format_version": 99})


def stored_callbacks(version):
    stopping = StabilityEarlyStopping(block=[0, 1, 2], patience=9)
    return [StabilityMonitor(SWAP), stopping, *[StabilityAudit(2, stack=False)] * (version > 1)]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_checkpoint_of_each_format_resumes_with_its_shadows(
    tmp_path, version, steady_dropout
):
    """Each file is of step 12 of `Project()`, by the release of its format. Never make it again."""
    path = Path(__file__).with_name(f"format_{version}.ckpt")
    saved = torch.load(path, weights_only=True)["callbacks"]
    callbacks = stored_callbacks(version)
    Project().fit(*callbacks, ckpt_path=path)
    assert callbacks[0].hits == [3]
    for callback in callbacks:
        state = saved[callback.state_key]
        assert state["format_version"] == version
        for tag, points in state["history"].items():
            assert callback.history[tag][: len(points)] == points
        # A shadow's state is a checkpoint too, which plain Lightning can go on from.
        torch.save(state["shadows"][0]["replica"], tmp_path / "shadow.ckpt")
        change = callback.swaps[0]
        data = {"rows": swapped_rows(change)} if isinstance(change, Swap) else {"without": change}
        separate = Project().fit(ckpt_path=tmp_path / "shadow.ckpt", **data)
        assert_same_weights(callback.shadows[0], separate.lightning_module)
