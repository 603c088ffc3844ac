import warnings

import pytest
import torch
import torch.nn.functional as F

from tests.callbacks.projects import SIZE, Net, Points, shared_by_all, shuffled
from tests.callbacks.test_guarantees import SETUPS
from tests.shadows.test_sizing import Reshapes
from torchstab.callbacks import verify


@pytest.mark.parametrize(
    "name",
    ["prefetching_thread", "stream", "several_loaders", "users_mirrored", "pytorch_lightning"],
)
def test_a_sound_project_passes(name):
    project = SETUPS[name]
    before = torch.get_rng_state()
    found = verify(
        lambda: (project.module(), project.loaders(project.dataset(range(SIZE)))),
        callbacks=project.callbacks,
        accelerator="cpu",
        **project.options,
    )
    assert found, str(found)
    assert str(found).count("holds") == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore::torchstab.StabilityWarning")
def test_the_first_step_and_parameter_that_differ_are_named():
    class CountsOutOfSight(Net):
        def __init__(self):
            super().__init__()
            torch.shared_by_all.clear()

        def on_before_optimizer_step(self, optimizer):
            if self.global_step >= 7:
                torch.shared_by_all.append(None)
                self.net[4].bias.grad *= len(torch.shared_by_all)

    with shared_by_all([]):
        found = verify(lambda: (CountsOutOfSight(), shuffled(Points())), accelerator="cpu")
    assert not found
    assert found.no_interference.startswith("after 9 step(s), net.4.bias differs")
    assert found.null_swap.startswith("after 8 step(s), net.4.bias differs")
    assert found.counterfactual.startswith("after 8 step(s), net.4.bias differs")


def test_a_project_that_does_not_repeat_itself_is_told_so():
    generator = torch.Generator()
    found = verify(lambda: (Net(), shuffled(Points(), generator=generator)), accelerator="cpu")
    assert "between two plain runs" in found.no_interference


def test_draws_that_depend_on_the_data_are_reported_as_the_exception_to_c():
    class DrawsByClass(Net):
        def loss(self, batch):
            torch.rand(int(batch[1].sum()))
            return super().loss(batch)

    found = verify(lambda: (DrawsByClass(), shuffled(Points())), accelerator="cpu")
    assert found
    assert f"C. True counterfactual: does not apply from step {found.draws_part_at}" in str(found)


def test_a_leak_that_no_shadow_can_be_shielded_from_is_found():
    class LearnsOutOfSight(Net):
        def __init__(self):
            super().__init__()
            torch.shared_by_all[:] = [0.0]

        def training_step(self, batch, batch_idx):
            if len(batch[0]) == 4 and self.global_step > 4:
                torch.shared_by_all[0] = float(batch[0].mean())
            return self.loss((batch[0] - torch.shared_by_all[0], batch[1]))

        def per_example_loss(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1], reduction="none")

    with shared_by_all([]), warnings.catch_warnings(action="ignore"):
        found = verify(lambda: (LearnsOutOfSight(), shuffled(Points())), accelerator="cpu")
    assert not found
    assert found.no_leak.endswith("differs if its fold is changed.")


def test_a_step_that_needs_whole_batches_passes():
    found = verify(lambda: (Reshapes(), shuffled(Points(), batch_size=8)), accelerator="cpu")
    assert found, str(found)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_random_stream_of_the_gpu_is_followed_and_left_alone():
    class DrawsByClassOnTheGpu(Net):
        def loss(self, batch):
            for _ in range(int(batch[1].sum())):
                torch.rand(1, device=self.device)
            return super().loss(batch)

    before = torch.cuda.get_rng_state()
    try:
        found = verify(
            lambda: (DrawsByClassOnTheGpu(), shuffled(Points())),
            accelerator="cuda",
            deterministic=True,
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert found, str(found)
    assert found.draws_part_at is not None
    assert torch.equal(torch.cuda.get_rng_state(), before)
