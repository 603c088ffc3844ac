import gc

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True)
def a_process_of_its_own(tmp_path, monkeypatch):
    """accelerate keeps its settings in globals, and Trainers collect garbage at each start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def no_pictures(request, monkeypatch):
    """Drawing a report takes longer than these runs do."""
    if "tensorboard" not in request.node.name:
        monkeypatch.setattr("torchstab.dashboard.figures.pictures", lambda *_, **__: {})
