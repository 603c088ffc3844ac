"""Guarantees D and E: what a run leaves on disk and in the logs, and which model it hands over."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.callbacks.huggingface.projects import (
    Project,
    assert_same_weights,
    bert,
    gpt2,
    loaded,
    lora,
    text,
    tokenizer,
    tokens,
)
from tests.callbacks.huggingface.setups import MODELS, SETTINGS, calling
from torchstab import Audit, Monitor, StabilityWarning, Stopping, Swap
from torchstab.isolation.weights import same_memory

pytestmark = pytest.mark.filterwarnings("ignore:The held-out loss only tracks")

# The labels follow no rule that carries over, so the held-out loss soon rises.
LONG = {"num_train_epochs": 12, "lr_scheduler_type": "constant"}
SAVING = {"save_strategy": "epoch"}


class EndsAt(tf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def plain_run_to(step, project, **arguments):
    trainer = project.build(**LONG | arguments)
    trainer.add_callback(EndsAt(step))
    trainer.train()
    trainer.optimizer.eval()
    return trainer.model


def stop(project, *others, **arguments):
    stopping = Stopping(block=range(8), patience=2, metric="loss", smooth=False)
    trainer = project.train(stopping, *others, **LONG | arguments)
    assert stopping.best_step < trainer.state.global_step < trainer.state.max_steps
    return stopping, trainer


@pytest.mark.parametrize("limit", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_every_way_to_the_model_gives_the_kept_one(limit):
    class SavesAtTheEnd(tf.TrainerCallback):
        def on_train_end(self, args, state, control, model, **_):
            model.save_pretrained("at_the_end")

    project = Project(parts=lambda: {"callbacks": [SavesAtTheEnd()]})
    stopping, trainer = stop(project, save_total_limit=limit, folder="run", **SAVING)
    trainer.save_model("saved")

    expected = plain_run_to(stopping.best_step, Project())
    assert_same_weights(trainer.model, expected)
    assert trainer.state.best_model_checkpoint == stopping.best_model_path
    for folder in ("saved", "at_the_end", stopping.best_model_path):
        assert_same_weights(tf.BertForSequenceClassification.from_pretrained(folder), expected)
    assert Path(f"run/checkpoint-{trainer.state.global_step}/optimizer.pt").exists()


@pytest.mark.slow
def test_the_kept_folder_of_a_lora_run_holds_its_adapters():
    project = Project(lora, text)
    stopping, _ = stop(project, learning_rate=0.2, **SAVING)
    plain_run_to(stopping.best_step, project, learning_rate=0.2).save_pretrained("expected")
    kept, expected = (
        load_file(f"{folder}/adapter_model.safetensors")
        for folder in (stopping.best_model_path, "expected")
    )
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_frozen_weights_that_were_mapped_from_a_file_are_saved_as_ever():
    def model():
        frozen = loaded(gpt2())
        frozen.transformer.wte.requires_grad_(False)  # The output layer is tied to it.
        return frozen

    Project(model, text).train().save_model("plain")
    Project(model, text).train(Monitor()).save_model("watched")
    saved = {Path(folder, "model.safetensors").read_bytes() for folder in ("plain", "watched")}
    assert len(saved) == 1


@pytest.mark.slow
def test_a_schedule_free_run_keeps_its_evaluation_point():
    project = SETTINGS["schedule_free"]
    stopping, trainer = stop(project)
    trainer.evaluate()
    assert_same_weights(trainer.model, plain_run_to(stopping.best_step, project))
    assert stopping.best_model_path is None


@pytest.mark.slow
def test_the_kept_model_outranks_load_best_model_at_end_and_says_so():
    best = {"eval_strategy": "epoch", "load_best_model_at_end": True, **SAVING}
    # The trainer's best is the last one, by this count.
    project = Project(parts=lambda: {"compute_metrics": lambda _, seen=[]: count(seen)})
    with pytest.warns(StabilityWarning, match="load_best_model_at_end"):
        stopping, trainer = stop(project, metric_for_best_model="count", **best)
    expected = plain_run_to(stopping.best_step, project, eval_strategy="epoch")
    assert_same_weights(trainer.model, expected)
    assert trainer.state.best_model_checkpoint.endswith(f"-{trainer.state.global_step}")


def count(seen):
    seen.append(None)
    return {"count": len(seen)}


@pytest.mark.slow
def test_the_audit_describes_the_model_that_load_best_model_at_end_loads():
    best = {"eval_strategy": "epoch", "load_best_model_at_end": True, **SAVING}
    best |= {"greater_is_better": True}  # The highest loss, which is an early one.
    audit, shorter = Audit(folds=2), Audit(folds=2)
    trainer = Project().train(audit, **best | LONG | {"num_train_epochs": 5})
    step = trainer.state.best_global_step
    assert step < trainer.state.global_step
    expected = Project().train(shorter, **LONG, eval_strategy="epoch", max_steps=step)
    assert_same_weights(trainer.model, expected.model)
    assert audit.estimates()["loss"] == shorter.estimates()["loss"]


def test_a_callbacks_average_is_judged_and_kept_and_its_teacher_is_left_alone():
    class Averages(tf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            self.average, self.teacher = copy.deepcopy(model), copy.deepcopy(model)

        def on_step_end(self, args, state, control, model, **_):
            for mean, own in zip(self.average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(own.data, 0.3)

        def on_train_end(self, args, state, control, model, **_):
            model.load_state_dict(self.average.state_dict())

    project, stopping = calling(Averages), Stopping(metric="loss", smooth=False, patience=100)
    settings = {"lr_scheduler_type": "constant", "learning_rate": 0.1}
    trainer = project.train(stopping, num_train_epochs=4, **settings)
    shorter = project.train(max_steps=stopping.best_step, **settings)
    assert stopping.best_step < trainer.state.global_step
    assert_same_weights(trainer.model, shorter.model)
    assert_same_weights(*(each.pop_callback(Averages).teacher for each in (trainer, shorter)))


def test_each_fold_is_scored_by_a_run_that_never_saw_it():
    audit = Audit(folds=2)
    project = Project(lambda: bert(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    project.train(audit)
    table = audit.examples()
    for fold, swap in enumerate(audit.swaps):
        model = project.train(swap=swap).model.eval()
        for number in table.index[table["fold"] == fold]:
            example = {k: torch.tensor([v]) for k, v in project.example(number).items()}
            expected = model(**example).loss.item()
            assert table["heldout_loss"][number] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "name", ["causal", "compute_loss_func", pytest.param("sft", marks=pytest.mark.slow)]
)
def test_a_language_models_heldout_loss_is_its_mean_over_tokens(name):
    project, block = MODELS[name], [1, 2, 7, 12]
    stopping = Stopping(block=Swap(block, [3, 4, 5, 6]), restore_best=False, patience=100)
    project.train(stopping)
    separate = project.train(swap=stopping.swaps[0])
    assert_same_weights(stopping.shadows[0], separate.model)
    rows = [project.example(number) for number in block]
    ids, labels = (
        torch.tensor([row.get(key, row["input_ids"]) for row in rows])
        for key in ("input_ids", "labels")
    )
    expected = separate.model.eval()(input_ids=ids, labels=labels).loss.item()
    assert stopping.history["early_stopping/heldout_loss"][-1][1] == pytest.approx(expected, 1e-5)


def test_the_folder_holds_a_plain_runs_files_and_bytes():
    class Writes(tf.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            with open(f"{self.args.output_dir}/losses.txt", "a") as file:
                print(loss.item(), file=file)
            if self.state.global_step == 8:
                self.save_model(f"{self.args.output_dir}/by_trainer")
                model.save_pretrained(f"{self.args.output_dir}/by_model")
            return loss

    def files(*studies):
        Project(trainer_class=Writes).train(*studies, folder="run", **SAVING)
        folder = Path("run").rename(f"run{len(studies)}")
        paths = (path for path in folder.rglob("*") if path.is_file())
        found = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        # The trainer's state has the rows of readings.
        return {n: v for n, v in found.items() if "torchstab" not in n and "_state.json" not in n}

    assert files(Monitor(Swap(17, 6))) == files()


def test_a_callback_that_only_watches_runs_once():
    calls = []

    class Watches(tf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            calls.append(model)

    trainer = Project(parts=lambda: {"callbacks": [Watches()]}).train(Monitor())
    assert calls == [trainer.model] * 12


def test_readings_reach_the_logs_the_callbacks_and_tensorboard(capsys):
    rows = []

    class Reports(tf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            rows.append(logs | {"step": state.global_step})

    monitor, tag = Monitor(Swap(17, 6)), "stability/parameter_distance"
    project = Project(parts=lambda: {"callbacks": [Reports()]})
    trainer = project.train(monitor, folder="run", report_to="tensorboard")

    expected = monitor.history[tag]
    assert {6, 8, 12} <= {step for step, _ in expected}
    for found in (rows, trainer.state.log_history):
        assert [(row["step"], row[tag]) for row in found if tag in row] == expected
    (folder,) = Path("run/runs").iterdir()
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    assert [(event.step, pytest.approx(event.value)) for event in events.Scalars(tag)] == expected
    assert EventAccumulator(f"run/_torchstab/runs/{folder.name}").Reload().Tags()["images"]
    assert json.loads(Path("run/_torchstab/summary.json").read_text()) == monitor.to_dict()
    printed = capsys.readouterr().out
    assert tag in printed
    assert "stability_layers" not in printed


def test_a_lora_shadow_shares_frozen_weights_and_does_not_store_them():
    monitor, shared = Monitor(Swap(17, 6)), []

    class Looks(tf.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, **_):
            pairs = zip(model.parameters(), monitor.shadows[0].parameters(), strict=True)
            shared.extend(same_memory(own, its) for own, its in pairs if not own.requires_grad)

    project = Project(lora, text, parts=lambda: {"callbacks": [Looks()]})
    project.train(monitor, folder="run", num_train_epochs=3, **SAVING)
    assert shared
    assert all(shared)
    stored = torch.load("run/checkpoint-18/torchstab.pt", weights_only=True)
    weights = stored["Monitor"]["shadows"][0]["replica"]["state_dict"]
    assert weights
    assert all("lora_" in name for name in weights)


@pytest.mark.slow
def test_the_report_shows_examples_as_text():
    project = Project(parts=lambda: {"processing_class": tokenizer()})
    project.train(audit := Audit(folds=2), folder="run")
    texts = [tokenizer().decode(tokens(number)) for number in range(project.size)]
    assert any(text in Path("run/_torchstab/report.html").read_text() for text in texts)
    saved = audit.save_report("report.html").read_text()
    assert all(text in saved for text in texts)
