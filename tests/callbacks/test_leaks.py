"""Guarantee F outside the batches. The labels are random, so a sound estimate is chance."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.projects import QUIET, seed_all
from tests.leaks import assert_at_chance, memorizer, random_labels
from torchstab import StabilityWarning, UnsupportedSetupError
from torchstab.callbacks import StabilityAudit

# A bank that is filled in on_fit_start knows the examples before the first step.
pytestmark = pytest.mark.filterwarnings(
    "error:(?!Before its first step):torchstab.StabilityWarning"
)


class Memorizer(L.LightningModule):
    def __init__(self):
        super().__init__()
        seed_all()
        self.net, self.data = memorizer(), random_labels()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def train_dataloader(self):
        return DataLoader(self.data, 100, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.03)


def audited(module, *callbacks, audit=None, epochs=5, **settings):
    audit = audit or StabilityAudit(2, every_n_steps=100)
    settings = QUIET | {"max_epochs": epochs} | settings
    L.Trainer(callbacks=[audit, *callbacks], **settings).fit(module)
    return audit


class Retrieves(Memorizer):
    """Answers with the label of the nearest example in its bank."""

    def __init__(self):
        super().__init__()
        self.keys, self.votes = torch.zeros(1, 100), torch.zeros(1, 2)

    def forward(self, x):
        return 0.01 * self.net(x) + 5 * self.votes[torch.cdist(x, self.keys).argmin(1)]

    def remember(self, batches):
        keys, labels = map(torch.cat, zip(*batches, strict=True))
        self.keys, self.votes = keys, F.one_hot(labels, 2).float()


ROUTES = {
    "trainer": lambda m: m.trainer.train_dataloader,
    "own loader": lambda m: m.train_dataloader(),
    "indices": lambda m: [m.data[[i]] for i in range(len(m.data))],
    "tensors": lambda m: [m.data.tensors],
}


def retrieving(hook, route):
    return type("Fills", (Retrieves,), {hook: lambda self: self.remember(ROUTES[route](self))})()


@pytest.mark.parametrize(
    ("hook", "route"),
    [
        ("on_fit_start", "own loader"),
        ("on_train_start", "trainer"),
        ("on_train_epoch_end", "indices"),
    ],
)
def test_a_hook_that_reads_the_training_set_gets_it_without_the_fold(hook, route):
    module = retrieving(hook, route)
    assert_at_chance(audited(module, epochs=2), module)


def test_a_hook_that_counts_on_the_number_of_examples_gets_others_in_the_folds_place():
    class FillsInPlace(Retrieves):
        def on_train_start(self):
            x, y = map(torch.cat, zip(*self.train_dataloader(), strict=True))
            self.remember([(x.view(200, 100), y)])

    module = FillsInPlace()
    assert_at_chance(audited(module, epochs=1), module)


def test_a_callback_that_reads_it_does_so_for_each_shadow():
    class Fills(L.Callback):
        def on_fit_start(self, trainer, module):
            module.remember(module.train_dataloader())

    module = Retrieves()
    assert_at_chance(audited(module, Fills(), epochs=1), module)


def test_examples_that_reach_a_shadow_by_another_way_are_refused():
    with pytest.raises(UnsupportedSetupError, match="training examples into keys"):
        audited(retrieving("on_train_start", "tensors"))


def test_a_bank_that_only_the_sanity_check_fills_ends_the_audit():
    class FillsOnce(Retrieves):
        val_dataloader, validation_step = Retrieves.train_dataloader, Retrieves.training_step

        def on_validation_start(self):
            if len(self.keys) == 1:
                self.remember(self.train_dataloader())

    with pytest.warns(StabilityWarning, match="training examples into keys"):
        audited(FillsOnce(), epochs=2, num_sanity_val_steps=1)


def test_figures_that_may_come_from_the_examples_are_named_beside_the_estimate():
    class Centred(Memorizer):
        def on_train_start(self):
            self.centre = self.data.tensors[0].mean(0)

    audit = audited(Centred(), epochs=1)
    with pytest.warns(StabilityWarning, match="gave centre the same values"):
        audit.estimates()


class GoesBack(Memorizer):
    def path(self):
        return self.trainer.checkpoint_callback.best_model_path

    def go_back(self):
        self.load_state_dict(torch.load(self.path())["state_dict"])

    def on_train_epoch_start(self):
        if self.current_epoch == 4:
            self.go_back()


def test_a_shadow_that_reloads_the_models_checkpoint_gets_its_own_weights(tmp_path):
    module = GoesBack()
    audit = audited(module, ModelCheckpoint(tmp_path), enable_checkpointing=True)
    assert_at_chance(audit, module)


def test_a_reload_when_training_ends_leaks_nothing_and_is_named(tmp_path):
    class EndsWithBest(GoesBack):
        on_train_epoch_start = L.LightningModule.on_train_epoch_start
        on_train_end = GoesBack.go_back

    module, saver = EndsWithBest(), ModelCheckpoint(tmp_path, every_n_epochs=4)
    audit = audited(module, saver, enable_checkpointing=True)
    with pytest.warns(StabilityWarning, match="on_train_end changed"):
        assert_at_chance(audit, module)


def test_weights_that_only_the_model_has_saved_end_the_audit(tmp_path):
    class Saves(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            torch.save({"state_dict": module.state_dict()}, tmp_path / "last.pt")

    module = type("Loads", (GoesBack,), {"path": lambda _: tmp_path / "last.pt"})()
    with pytest.warns(StabilityWarning, match="weights that the model had trained"):
        audit = audited(module, Saves())
    with pytest.raises(RuntimeError, match="no results"):
        audit.estimates()


TEACHERS = []


class Distils(Memorizer):
    def forward(self, x):
        return self.net(x) + sum(teacher(x).detach() for teacher in TEACHERS)


def test_a_callback_that_copies_the_model_into_a_global_copies_each_shadow_for_itself():
    class Freezes(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 3:
                TEACHERS.append(copy.deepcopy(module.net))

    module = Distils()
    try:
        assert_at_chance(audited(module, Freezes()), module)
    finally:
        TEACHERS.clear()


def test_a_new_audit_refuses_weights_that_have_trained_on_its_examples():
    audited(first := Memorizer(), epochs=2)
    second = Memorizer()
    second.net[0].load_state_dict(first.net[0].state_dict())
    with pytest.raises(UnsupportedSetupError, match="give every fit the same audit"):
        audited(second)
    x, y = first.data.tensors
    second.data = TensorDataset(x.roll(1, 1), y)
    assert audited(second, epochs=1).estimates()


def test_the_head_and_then_everything_are_audited_by_one_audit_in_two_fits():
    module = Memorizer()
    module.net[0].requires_grad_(False)
    audit = audited(module)
    assert_at_chance(audited(module.requires_grad_(), audit=audit), module)


def test_weights_that_were_unfrozen_but_never_trained_can_start_a_new_audit():
    class Unfreezes(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.requires_grad_()

    first = Memorizer()
    first.net[0].requires_grad_(False)
    pretrained = copy.deepcopy(first.net[0].state_dict())
    audited(first, Unfreezes(), epochs=1)
    second = Memorizer()
    second.net[0].load_state_dict(pretrained)
    assert audited(second, epochs=1).estimates()


def test_weights_of_unknown_origin_that_fit_already_are_named_beside_the_estimate():
    module = Memorizer()
    module.net[0].reset_parameters()  # Else it would train to weights that another test has seen.
    L.Trainer(**QUIET | {"max_epochs": 5}).fit(module)
    audit = audited(module, epochs=1)
    with pytest.warns(StabilityWarning, match="Before its first step"):
        audit.estimates()
