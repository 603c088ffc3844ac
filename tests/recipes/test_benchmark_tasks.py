import gzip
from dataclasses import replace

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer

from torchstab.recipes.benchmarks import harness, suites
from torchstab.recipes.benchmarks.pretrained import Definitions
from torchstab.recipes.benchmarks.sources import (
    Folders,
    Images,
    RareClass,
    Series,
    Table,
    Tagged,
    Text,
)
from torchstab.recipes.benchmarks.tasks import Task, TaskLoss, fit, predict

SATELLITE = Task("satellite", Table("satellite"), 400, 80, 2, "Adam", 6e-3)
EVERY_TASK = [
    task for suite in (suites.STOPPING, suites.AUDIT) for own in suite.values() for task in own
]


def loss_of(model, examples):
    return TaskLoss()(predict(model, examples.inputs), examples.targets)


@pytest.mark.parametrize("suite", [suites.STOPPING, suites.AUDIT])
def test_development_and_evaluation_share_no_source(suite):
    def origin(source):
        if hasattr(source, "source"):
            return origin(source.source)
        return type(source), *(getattr(source, name, None) for name in ("name", "half", "topics"))

    first, second = ({origin(t.source) for t in suite[n]} for n in ("development", "evaluation"))
    assert not first & second
    assert all(len({task.name for task in tasks}) == len(tasks) for tasks in suite.values())


@pytest.mark.parametrize("subfolder", [".", "FashionMNIST/raw"])
def test_the_halves_of_the_images_are_read_from_either_layout(tmp_path, subfolder):
    folder = tmp_path / subfolder
    folder.mkdir(parents=True, exist_ok=True)
    labels = np.repeat(np.uint8([0, 1]), 10)
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16 + 20 * 28 * 28)))
    (folder / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.data))
    for half in (0, 1):
        inputs, targets = Images(half).pool(Folders(tmp_path)).examples
        assert (inputs.shape, targets.tolist()) == ((10, 1, 14, 14), [half] * 10)


def test_missing_data_is_named_with_its_remedy(tmp_path):
    with pytest.raises(ValueError, match="Install Debian's wordnet-base"):
        Definitions(0).pool(Folders(wordnet=tmp_path))


def test_each_embedded_task_gives_its_network_a_finite_loss():
    tasks = [task for task in EVERY_TASK if isinstance(task.source, Table | Series | Text)]
    assert len(tasks) > 20
    for task in tasks:
        draw = task.draw(0, Folders())
        assert len(draw.train.inputs) == task.size
        assert len(draw.test.inputs) >= 300
        assert 0 < loss_of(task.network(draw.train.inputs, draw.outputs), draw.test) < 5


@pytest.mark.parametrize("noise", ["uniform", "confused"])
def test_exactly_the_marked_labels_are_wrong(noise):
    clean = SATELLITE.draw(3, Folders())
    noisy = replace(SATELLITE, noise=noise, noise_share=0.2).draw(3, Folders())
    assert torch.equal(noisy.is_wrong, noisy.train.targets != clean.train.targets)
    assert noisy.is_wrong.float().mean() == pytest.approx(0.2, abs=0.06)
    pairs = torch.stack([clean.train.targets, noisy.train.targets])[:, noisy.is_wrong]
    assert (pairs.unique(dim=1).shape[1] <= clean.outputs) == (noise == "confused")


@pytest.mark.parametrize("as_set", [False, True])
def test_a_wrong_example_lacks_exactly_one_of_its_tags(as_set):
    task = replace(SATELLITE, source=Tagged(Table("letters"), 4, (0, 4, 8), as_set))
    clean = task.draw(0, Folders())
    noisy = replace(task, noise="missing", noise_share=0.5).draw(0, Folders())
    lost = (clean.train.targets > 0).sum(1) - (noisy.train.targets > 0).sum(1)
    assert torch.equal(lost, noisy.is_wrong.long())
    assert 30 < noisy.is_wrong.sum() < 200


def test_a_rare_class_has_its_share():
    targets = RareClass(Table("satellite"), 2, 0.02).pool(Folders()).examples.targets
    assert targets.float().mean() == pytest.approx(0.02, abs=0.001)


def test_no_test_window_overlaps_a_training_window(tmp_path, monkeypatch):
    module = "torchstab.recipes.benchmarks.sources"
    monkeypatch.setattr(f"{module}.load_sequence", lambda name: torch.arange(400))
    draw = replace(SATELLITE, source=Text("positions"), size=30).draw(0, Folders(tmp_path))
    train, test, spare = (set(torch.cat(part).flatten().tolist()) for part in draw[:3])
    assert not train & (test | spare)


def test_no_test_example_is_of_a_group_in_training():
    draw = replace(SATELLITE, source=Table("concrete", group_columns=7)).draw(0, Folders())
    train, test = ({tuple(row) for row in part.inputs[:, :7].tolist()} for part in draw[:2])
    assert len(train) == len(set(draw.groups)) < 300
    assert not train & test


def test_a_saved_trial_does_not_run_again(tmp_path):
    ran = []

    def trial(seed):
        return harness.Trial(
            "a", seed, tmp_path / f"{seed}.json", lambda: ran.append(seed) or {"m": {"x": seed}}
        )

    harness.run_trials([trial(1)], jobs=1)
    results = harness.run_trials([trial(1), trial(2)], jobs=1)
    assert ran == [1, 2]
    assert results["x"].to_dict() == {("a", 1, "m"): 1, ("a", 2, "m"): 2}


def start_a_trainer():
    Trainer(logger=False)
    return {"m": {"x": 1}}


@pytest.mark.slow
def test_worker_processes_print_none_of_lightnings_advice(tmp_path, capfd):
    trial = harness.Trial("a", 0, tmp_path / "0.json", start_a_trainer)
    results = harness.run_trials([trial], jobs=2)
    assert results["x"].tolist() == [1]
    assert "GPU available" not in "".join(capfd.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [task for task in suites.STOPPING["development"] if task.schedule == "linear"]
)
def test_a_pretrained_top_learns_from_its_frozen_part(task):
    draw = task.draw(0, Folders())
    untrained = task.network(draw.train.inputs, draw.outputs)
    trained = fit(replace(task, epochs=2), draw.train, draw.outputs, 0)
    assert loss_of(trained, draw.test) < loss_of(untrained, draw.test)
