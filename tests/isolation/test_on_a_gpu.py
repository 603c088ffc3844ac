"""What only CUDA can show. `.ci/gpu` runs these."""

import pytest
import torch
from torch import nn

from tests.callbacks.projects import Net, Project, assert_same_weights
from torchstab import Swap, UnsupportedSetupError
from torchstab.callbacks import StabilityMonitor

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def reset_determinism():
    yield
    torch.use_deterministic_algorithms(False)


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 6, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.net(self.lstm(x.view(-1, 3, 2))[0][:, -1])


def test_a_null_shadow_gets_the_models_cudnn_dropout():
    monitor = StabilityMonitor(Swap(3, 3))
    model = Project(Recurrent).fit(monitor, accelerator="cuda", devices=1).lightning_module
    torch.testing.assert_close(
        monitor.shadows[0].state_dict(), model.state_dict(), atol=1e-4, rtol=0
    )


def test_a_deterministic_run_with_cudnn_dropout_is_refused_and_the_remedy_works(monkeypatch):
    project = Project(
        Recurrent, trainer={"accelerator": "cuda", "devices": 1, "deterministic": True}
    )
    with pytest.raises(UnsupportedSetupError, match="cuDNN"):
        project.fit(StabilityMonitor())
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    monitored = project.fit(StabilityMonitor())
    assert_same_weights(monitored.lightning_module, project.fit().lightning_module)


def test_a_backward_hook_prints_for_the_model_only(capsys):
    class Prints(Net):
        def on_train_start(self):
            self.net[0].weight.register_hook(lambda _: print("hook"))

    trainer = Project(Prints).fit(StabilityMonitor(Swap(3, 3)), accelerator="cuda", devices=1)
    assert capsys.readouterr().out.count("hook") == trainer.global_step
