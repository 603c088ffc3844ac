"""Apple's GPUs have no float64. A mode plays such a device on the CPU."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tests.callbacks.projects import Net, Points, Project, shuffled
from torchstab import Audit, Monitor, StabilityLoop, Stopping
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor
from torchstab.isolation.torch_internals import tree_leaves
from torchstab.optim import NAG, SGLD, HeavyBall, ProximalPoint

DEVICE = torch.device("cpu", 0)


class NoFloat64(TorchFunctionMode):
    """Parameters are on the device, and so is all that comes of them until it is moved off."""

    def __init__(self):
        super().__init__()
        self.faults = set()
        self.placed = WeakIdKeyDictionary()

    def is_on_device(self, item):
        if isinstance(item, torch.Tensor):
            return isinstance(item, nn.Parameter) or item in self.placed
        return isinstance(item, torch.device) and item == DEVICE

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        inputs = tree_leaves((args, kwargs))
        if not any(map(self.is_on_device, inputs)):
            return result
        if isinstance(result, torch.device):
            return DEVICE
        if function == torch.Tensor.is_cpu.__get__:
            return False
        places = [
            each for each in inputs[1:] if isinstance(each, str | torch.device | torch.Tensor)
        ]
        is_moved = function is torch.Tensor.to and places and not self.is_on_device(places[0])
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            # A move that also converts is refused there too.
            if tensor.dtype in (torch.float64, torch.complex128):
                self.note_fault()
            elif is_moved or function is torch.Tensor.cpu:
                return tensor.view_as(tensor)
            else:
                self.placed[tensor] = True
        return result

    def note_fault(self):
        frame = inspect.currentframe()
        while frame and not frame.f_globals["__name__"].startswith("torchstab."):
            frame = frame.f_back
        self.faults.add(frame and f"{frame.f_globals['__name__']}:{frame.f_lineno}")


@pytest.mark.parametrize(
    ("use", "is_fault"),
    [
        (lambda weight: (weight * 2).sum(dtype=torch.float64), True),
        (lambda weight: torch.zeros(1, dtype=torch.float64, device=weight.device), True),
        (lambda weight: torch.ones(1).to(weight.device).double(), True),
        (lambda weight: weight.to("cpu", torch.float64), True),
        (lambda weight: weight.detach().cpu().double() + torch.ones(1).double(), False),
    ],
)
def test_the_mode_tells_the_device_from_the_cpu(use, is_fault):
    with NoFloat64() as device:
        use(nn.Parameter(torch.ones(1)))
    assert bool(device.faults) == is_fault


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
@pytest.mark.parametrize("stack", [False, True])
def test_a_fit_and_its_answers(stack, tmp_path):
    callbacks = [StabilityMonitor(), StabilityEarlyStopping(), StabilityAudit(2, stack=stack)]
    options = {"max_epochs": 2, "logger": True, "default_root_dir": tmp_path}
    with NoFloat64() as device:
        Project(loaders=lambda data: shuffled(data, batch_size=6)).fit(*callbacks, **options)
        assert all(callback.summary() for callback in callbacks)
        assert len(callbacks[2].examples()) == len(Points())
    assert device.faults == set()


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: NAG(parameters, 0.1),
        lambda parameters: HeavyBall(parameters, 0.1),
        lambda parameters: SGLD(parameters, 0.1, 0.01),
        lambda parameters: ProximalPoint(parameters, 0.1, max_iter=2),
    ],
)
def test_an_optimizer(make):
    model, (inputs, labels) = Net(), next(iter(shuffled(Points())))
    optimizer = make(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model.loss((inputs, labels))).backward()
        return loss

    with NoFloat64() as device:
        optimizer.step(closure)
        with optimizer.solution():
            model(inputs)
    assert device.faults == set()


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
def test_a_plain_loop():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    model, studies = nn.Linear(6, 3), [Monitor(), Stopping(), Audit(2)]
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), shuffled(Points(), batch_size=12)
    with NoFloat64() as device:
        with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=studies) as run:
            for _ in range(2):
                for batch in loader:
                    run.step(step, batch)
                run.end_epoch()
        assert all(study.summary() for study in studies)
    assert device.faults == set()
