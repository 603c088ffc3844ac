import pytest
import torch

from tests.callbacks.projects import SIZE, Net, Points, shared_by_all, shuffled
from tests.callbacks.test_guarantees import SETUPS
from torchstab.callbacks import verify


@pytest.mark.parametrize(
    "name", ["augmentation", "stream", "several_loaders", "users_mirrored", "pytorch_lightning"]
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
    assert str(found).count("holds") == 3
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
