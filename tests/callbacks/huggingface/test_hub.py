"""What `push_to_hub` would upload, by the Hub client's own filter. Nothing is sent."""

from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from tests.callbacks.huggingface.projects import Project, tokenizer, tokens
from torchstab import Monitor, Stopping, Swap
from torchstab.dashboard.events import find_events

pytestmark = pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")


@pytest.fixture
def uploads(monkeypatch):
    found = {}

    def upload_folder(_, *, folder_path, ignore_patterns=None, **options):
        paths = (path for path in Path(folder_path).rglob("*") if path.is_file())
        names = [path.relative_to(folder_path).as_posix() for path in paths]
        for name in filter_repo_objects(names, ignore_patterns=ignore_patterns):
            found[name] = Path(folder_path, name).read_bytes()
        (job := Future()).set_result(None)
        return job

    def create_repo(_, name, **options):
        return SimpleNamespace(repo_id=name)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for fake in (upload_folder, create_repo):
        monkeypatch.setattr(HfApi, fake.__name__, fake)
        # Older versions of transformers import these two by name.
        name = f"transformers.trainer.{fake.__name__}"
        monkeypatch.setattr(name, partial(fake, None), raising=False)
    monkeypatch.setattr("transformers.Trainer.create_model_card", lambda *_, **__: None)
    return found


def test_a_later_trainer_uploads_no_example_and_no_file_of_ours(uploads):
    project = Project(parts=lambda: {"processing_class": tokenizer()})
    studies = Monitor(Swap(17, 6)), Stopping()
    arguments = {"save_strategy": "epoch", "report_to": "tensorboard", "num_train_epochs": 4}
    project.train(*studies, folder="run", **arguments)
    project.build(folder="run").push_to_hub()

    example = tokenizer().decode(tokens(17)).encode()
    assert example in next(Path("run").rglob("report.html")).read_bytes()
    assert Path(studies[1].best_model_path, "model.safetensors").exists()
    assert [name for name in uploads if "tfevents" in name]
    assert [name for name in uploads if "safetensors" in name] == ["model.safetensors"]
    for name, content in uploads.items():
        assert "torchstab" not in name
        assert not [word for word in (example, b"\x89PNG", b"torchstab") if word in content]


def test_an_uploaded_checkpoint_holds_no_shadow_and_still_resumes_them(uploads):
    pushing = {"push_to_hub": True, "hub_strategy": "checkpoint", "save_strategy": "epoch"}
    whole, resumed = Monitor(Swap(17, 6)), Monitor(Swap(17, 6))
    Project().train(whole, folder="run", **pushing)
    Project().train(resumed, resume="run/checkpoint-6")
    assert "optimizer.pt" in uploads
    assert not [name for name in uploads if "torchstab" in name]
    assert resumed.history == whole.history


def test_a_remote_folder_is_not_uploaded_and_so_gets_the_whole_dashboard(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", url := f"memory://{tmp_path.name}")
    Project().train(Monitor(), folder="run", report_to="tensorboard", num_train_epochs=1)
    assert any(find_events(url, ["stability/summary"]))
    assert [path.name for path in Path().iterdir()] == ["run"]
