"""Folds share the model's frozen part only where that gives what computing it would."""

import copy
import random
import warnings
from argparse import Namespace
from collections import deque
from functools import partial
from unittest import mock

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.callbacks.projects import QUIET, assert_same_weights, seed_all, shared_by_all
from torchstab import Audit, StabilityLoop, StabilityWarning
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping
from torchstab.shadows.frozen import cache
from torchstab.shadows.frozen.module_state import MAX_VALUES, ModuleState
from torchstab.shadows.frozen.rows import row_digests

SIZE, EPOCHS, SHARED = 48, 3, "computed once and shared"
_generator = torch.Generator().manual_seed(0)
X = torch.randn(SIZE, 6, generator=_generator)
Y = (X[:, :3] + torch.randn(SIZE, 3, generator=_generator)).argmax(1)
PHASE = {"is_late": False}


class Counting(nn.Linear):
    def forward(self, x):
        if hasattr(torch, "shared_by_all"):
            torch.shared_by_all.append(len(x))
        return super().forward(x)


def body(*more):
    return nn.Sequential(Counting(6, 8), *more).requires_grad_(False)


class Transfer(L.LightningModule):
    def __init__(self, *more):
        super().__init__()
        self.body, self.head = body(*more), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def on_train_epoch_start(self):
        PHASE["is_late"] = self.current_epoch > 0
        if self.current_epoch == 1:
            self.change()

    def change(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


def fit(make, *callbacks, data=(X, Y), epochs=EPOCHS, batch_size=16, **options):
    seed_all()
    PHASE["is_late"] = False
    module, loader = make(), DataLoader(TensorDataset(*data), batch_size, shuffle=True)
    trainer = L.Trainer(callbacks=list(callbacks), **QUIET | {"max_epochs": epochs} | options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The held-out loss", StabilityWarning)
        trainer.fit(module, loader)
    return module


def assert_as_unshared(make, tolerance=1e-4, **options):
    audit, unshared = StabilityAudit(3), StabilityAudit(3, stack=False)
    assert_same_weights(fit(make, audit, **options), fit(make, **options))
    fit(make, unshared, **options)
    close = {"atol": tolerance, "rtol": tolerance}
    found, expected = ([fold.state_dict() for fold in each.shadows] for each in (audit, unshared))
    torch.testing.assert_close(found, expected, **close)
    found, expected = (each.history["audit/loss"] for each in (audit, unshared))
    torch.testing.assert_close(found, expected, **close)
    assert nn.Module._compiled_call_impl is None
    return audit.summary()


def passes_saved(train, study, epochs):
    """How many fewer times an epoch an example passes the frozen layer than with `stack=False`."""
    totals, studies = [], [study(), study(stack=False)]
    for each in studies:
        with shared_by_all([]) as rows:
            train(each)
        totals.append(sum(rows))
    return (totals[1] - totals[0]) / (epochs * SIZE), studies


class Chain(Transfer):
    """As in a ResNet, the frozen layers and the head are parts of one module."""

    def __init__(self):
        super().__init__()
        frozen = body(nn.ReLU(inplace=True), nn.Identity(), nn.Linear(8, 8), nn.Tanh())
        self.body = nn.Sequential(*frozen, nn.Dropout(0.3), nn.Linear(8, 8))


class UnderNoGrad(Transfer):
    def __init__(self):
        super().__init__(nn.ReLU())
        self.body.requires_grad_(True)

    def forward(self, x):
        with torch.no_grad():
            features = self.body(x)
        return self.head(features)


class Unfreezes(Transfer):
    def change(self):
        self.body.requires_grad_(True)


class SkipsLate(Chain):
    def forward(self, x):
        first = self.body[0](x)
        last = self.body[1:](first)
        return self.head(last + first if PHASE["is_late"] else last)


class NormalizesLate(Transfer):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(8).eval())

    def change(self):
        self.body.train()


class Teaches(Transfer):
    """From the second epoch on, the frozen weights follow each model's own head."""

    def on_train_batch_end(self, *_):
        if self.current_epoch:
            self.body[0].weight.data[:3].lerp_(self.head.weight.data[:, :6], 0.2)


class Tempers(Transfer):
    def __init__(self):
        super().__init__(nn.Softplus())

    def change(self):
        self.body[1].beta = 1 + 9 * self.head.bias.abs().sum().item()


class Hooked(Transfer):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh())
        self.body[1].register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.kept = output

    def forward(self, x):
        return self.head(self.body(x) + self.kept)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) if self.training else x


class MixesFirst(Transfer):
    def forward(self, x):
        return super().forward(0.7 * x + 0.3 * x.flip(0) if self.training else x)


def pass_outside(x):
    PHASE["features"] = x
    return x * 2


class ReadsOutside(Transfer):
    def __init__(self):
        super().__init__(Function(pass_outside))

    def forward(self, x):
        features = self.body(x)
        return self.head(features + PHASE["features"] if self.training else features)


class GetsNoRows(Transfer):
    """As a layer does that takes only the rows that pass some test."""

    def forward(self, x):
        return self.head(self.body(x[:0]).sum(0) + self.body(x))


def ending_in(function):
    return lambda: Transfer(Function(function))


SHARING = {
    "whole": lambda: Transfer(nn.ReLU()),
    "chain": Chain,
    "no_grad": UnderNoGrad,
    "unfrozen_later": Unfreezes,
    "inner_output_read_later": SkipsLate,
    "batch_norm_trains_later": NormalizesLate,
    "written_through_data": Teaches,
    "own_setting": Tempers,
    "hooked": Hooked,
    "parametrized": lambda: Transfer(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))),
    "writes_a_global": ReadsOutside,
    "empty_batch": GetsNoRows,
    "batch_statistics": lambda: Transfer(nn.BatchNorm1d(8, track_running_stats=False)),
    "mixes_later": ending_in(lambda x: x + x.roll(1, 0) if PHASE["is_late"] else x),
    "mixes_at_times": ending_in(lambda x: x + x.flip(0) if random.random() < 0.3 else x),
    "mixes_faintly": ending_in(lambda x: x + 1e-5 * x.mean(0)),
    "counts_rows": ending_in(lambda x: x * len(x) / 16),
}


@pytest.mark.parametrize("name", SHARING)
def test_folds_get_what_they_would_have_computed(name):
    assert SHARED in assert_as_unshared(SHARING[name])


class Scales(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def forward(self, x):
        return x * float(np.mean([*self.factors] if np.iterable(self.factors) else self.factors))


@pytest.mark.parametrize(
    "hold", [np.float64, partial(np.full, 4), pd.Series, lambda x: [x] * 20, lambda x: {x}]
)
def test_a_folds_own_numbers_count_in_a_frozen_module_with_dropout(hold):
    """The trial of such a module does not look at the model's output, so it cannot show this."""

    class Rescales(Transfer):
        def __init__(self):
            super().__init__(nn.Dropout(1e-9), Scales(hold(1.0)))

        def change(self):
            self.body[2].factors = hold(1 + 9 * self.head.bias.abs().sum().item())

    assert SHARED in assert_as_unshared(Rescales)


SHIFT = {"in_a_dict": 0.0}
global_shift = 0.0


class Shifts(nn.Module):
    """Adds a number that is kept in one of many places."""

    of_the_class = 0.0

    def __init__(self, place):
        super().__init__()
        self.place, self.array, self.list = place, np.zeros(50_000), [0.0] * 5_000
        self.deep = Namespace(a=[{"b": Namespace(c=deque([0.0]))}])
        self.unregistered = [nn.PReLU(init=0.0).requires_grad_(False)]
        self.function = partial(float, 0.0)

    def set(self, value):
        match self.place:
            case "array":
                self.array[7] = value
            case "list":
                self.list[-1] = value
            case "deep":
                self.deep.a[0]["b"].c[0] = value
            case "unregistered":
                self.unregistered[0].weight.fill_(value)
            case "partial":
                self.function = partial(float, value)
            case "closure":
                self.function = lambda: value

    def forward(self, x):
        held = self.array[7] + self.list[-1] + self.deep.a[0]["b"].c[0] + self.function()
        outside = SHIFT["in_a_dict"] + global_shift + self.of_the_class
        return x + held + self.unregistered[0].weight + outside


class TracksTheInputs(Transfer):
    def __init__(self, place, dropout):
        super().__init__(nn.Dropout(dropout), Shifts(place))
        self.largest = 0.0

    def training_step(self, batch):
        global global_shift
        # Only the fold that holds the largest input sees another maximum than the model.
        self.largest = max(self.largest, batch[0].max().item())
        shifts = self.body[2]
        shifts.set(self.largest)
        SHIFT["in_a_dict"] = self.largest if shifts.place == "global_dict" else 0.0
        global_shift = self.largest if shifts.place == "global" else 0.0
        Shifts.of_the_class = self.largest if shifts.place == "class" else 0.0
        return super().training_step(batch)


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
@pytest.mark.parametrize(
    "place",
    [
        "array",
        "list",
        "deep",
        "unregistered",
        "partial",
        "closure",
        "global",
        "global_dict",
        "class",
    ],
)
def test_a_statistic_that_a_frozen_module_reads_does_not_leak_wherever_it_is_kept(place, dropout):
    folds = [(np.setdiff1d(range(SIZE), test), test) for test in np.split(np.arange(SIZE), 3)]
    shadows = []
    for largest in (4.0, 8.0):
        x, audit = X.clone(), StabilityAudit(folds, deduplicate=False)
        x[-1, 0] = largest
        fit(partial(TracksTheInputs, place, dropout), audit, data=(x, Y), epochs=2)
        shadows.append(audit.shadows[-1].state_dict())
    torch.testing.assert_close(*shadows)


def test_a_global_that_the_frozen_part_cannot_read_does_not_keep_it_from_being_shared():
    class Records(Transfer):
        def __init__(self):
            super().__init__(nn.Dropout(0.5), Function(torch.tanh), nn.Linear(8, 8))

        def training_step(self, batch):
            PHASE["loss"] = (loss := super().training_step(batch)).item()
            return loss

    saved, _ = passes_saved(partial(fit, Records, epochs=4), partial(StabilityAudit, 3), 4)
    assert saved > 3


@pytest.mark.parametrize("held", [[0] * MAX_VALUES, np.zeros(2**22)], ids=["list", "array"])
def test_a_module_that_holds_too_much_to_compare_has_no_state(held):
    assert ModuleState.of(Scales(held[:1000]), None) is not None
    assert ModuleState.of(Scales(held), None) is None


def test_copies_of_a_module_that_holds_a_table_with_text_match_until_a_cell_differs():
    module = Scales(pd.DataFrame({"name": ["first", "second"], "share": [0.3, 0.7]}))
    other = copy.deepcopy(module)
    state = ModuleState.of(module, None)
    assert state.matches(ModuleState.of(other, None))
    other.factors.loc[1, "share"] = 0.6
    assert not state.matches(ModuleState.of(other, None))


def test_nothing_after_mixup_is_shared():
    assert SHARED not in assert_as_unshared(MixesFirst)


def test_sharing_keeps_mixed_precision():
    assert SHARED in assert_as_unshared(Chain, 3e-2, precision="bf16-mixed")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_folds_share_on_cuda():
    assert SHARED in assert_as_unshared(Chain, 1e-3, accelerator="cuda", devices=1)


@pytest.mark.parametrize(
    "make", [Chain, UnderNoGrad, SHARING["parametrized"], lambda: Transfer(nn.Dropout(0.5))]
)
def test_neither_folds_nor_later_checks_compute_the_frozen_part(make):
    """Three folds train on each example twice, and a check scores it twice."""
    saved, _ = passes_saved(partial(fit, make, epochs=4), partial(StabilityAudit, 3), 4)
    assert saved > 3


def test_a_stopping_block_shares_the_frozen_part():
    """Its shadow trains on two thirds of the examples, and is scored on the rest."""
    saved, _ = passes_saved(partial(fit, Chain, epochs=4), StabilityEarlyStopping, 4)
    assert saved > 1


def test_scoring_computes_what_its_memory_cannot_hold():
    train = partial(fit, Chain, epochs=4)
    with mock.patch.object(cache, "MEMORY_LIMIT", 600):
        saved, (audit, unshared) = passes_saved(train, partial(StabilityAudit, 3), 4)
    assert 2 < saved < 3
    torch.testing.assert_close(audit.predictions(), unshared.predictions())


@pytest.mark.parametrize("name", ["chain", "mixes_faintly", "batch_statistics", "dropout"])
def test_a_folds_examples_do_not_reach_its_shadow_through_the_frozen_part(name):
    make = SHARING.get(name, lambda: Transfer(nn.Dropout(0.5), nn.Linear(8, 8)))
    held = list(range(0, SIZE, 2))
    kept = list(range(1, SIZE, 2))
    changed = X.clone()
    changed[held] = 5 * X[held].flip(1)
    shadows = []
    for x in (X, changed):
        audit = StabilityAudit([(kept, held), (held, kept)])
        fit(make, audit, data=(x, Y))
        shadows.append(audit.shadows[0])
    assert SHARED in audit.summary()
    assert_same_weights(*shadows)


@pytest.mark.slow
def test_a_compiled_model_is_left_alone():
    class Compiled(Transfer):
        def __init__(self):
            super().__init__(nn.ReLU())
            self.head = torch.compile(self.head, backend="eager")

    assert SHARED not in assert_as_unshared(Compiled)


def test_digests_tell_one_hot_rows_and_their_order_apart():
    digests = row_digests(torch.eye(2000))
    assert len(set(digests)) == 2000
    assert row_digests(torch.eye(2000)[[7, 3]]) == [digests[7], digests[3]]


def resnet():
    from torchvision.models import ResNet
    from torchvision.models.resnet import BasicBlock

    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=3).eval().requires_grad_(False)
    model.fc.requires_grad_(True)
    return model, model.layer2[0].conv1


def timm_transformer():
    import timm

    options = {"img_size": 16, "patch_size": 8, "embed_dim": 12, "depth": 3, "num_classes": 3}
    model = timm.create_model("vit_tiny_patch16_224", **options).requires_grad_(False)
    nn.ModuleList([model.blocks[2], model.head]).requires_grad_(True)
    return model, model.blocks[1].mlp.fc1


def count_rows(layer):
    """A hook would rule sharing out, so the layer gets a class that counts."""

    class Counted(type(layer)):
        def forward(self, x):
            torch.shared_by_all.append(len(x))
            return super().forward(x)

    layer.__class__ = Counted


def assert_shares_and_agrees(train):
    """`train(audit)` takes six epochs, and returns the model."""
    models = []
    saved, (audit, unshared) = passes_saved(lambda a: models.append(train(a)), partial(Audit, 3), 6)
    assert saved > 3
    with shared_by_all([]):
        assert_same_weights(models[0], train(None))
    found, expected = ([fold.state_dict() for fold in each.shadows] for each in (audit, unshared))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    found, expected = (each.estimates()["loss"].value for each in (audit, unshared))
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("make", [pytest.param(resnet, marks=pytest.mark.slow), timm_transformer])
def test_a_plain_loop_shares_the_frozen_layers_of_a_librarys_model(make):
    pictures = torch.randn(SIZE, 3, 16, 16, generator=torch.Generator().manual_seed(0))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()

    def train(audit):
        seed_all()
        model, layer = make()
        count_rows(layer)
        loader = DataLoader(TensorDataset(pictures, Y), 24, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        if audit is None:
            for batch in (batch for _ in range(6) for batch in loader):
                step(model, optimizer, batch)
            return model
        with StabilityLoop(model, optimizer, loader=loader, loss=loss, studies=[audit]) as run:
            for _ in range(6):
                for batch in loader:
                    run.step(step, batch)
                run.end_epoch()
        return model

    assert_shares_and_agrees(train)


def bert(transformers, dropout=0.0):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(
        vocab_size=50, intermediate_size=8, num_labels=3, **sizes, **rates
    )
    model = transformers.BertForSequenceClassification(config)
    return model, model.bert.encoder.layer[0].output.dense


def llama(transformers):
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, intermediate_size=8, num_labels=3, pad_token_id=0, **sizes
    )
    model = transformers.LlamaForSequenceClassification(config)
    return model, model.model.layers[0].mlp.up_proj


def pad(examples):
    ids = nn.utils.rnn.pad_sequence([each["input_ids"] for each in examples], batch_first=True)
    labels = torch.tensor([each["labels"] for each in examples])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def text_trainer(make, folder, **options):
    """Every batch has one longest text, so one fold's batch has less padding than the model's."""
    import transformers

    from torchstab.callbacks.huggingface import attach

    def train(audit):
        seed_all()
        lengths = (torch.randperm(SIZE) + 3).tolist()
        texts = [torch.randint(1, 50, (length,)) for length in lengths]
        data = [{"input_ids": ids, "labels": int(y)} for ids, y in zip(texts, Y, strict=True)]
        model, layer = make(transformers)
        count_rows(layer)
        model.base_model.requires_grad_(False)
        settings = {"num_train_epochs": 6, "per_device_train_batch_size": 24, "optim": "sgd"}
        quiet = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, learning_rate=0.5, **settings, **quiet, **options
        )
        trainer = transformers.Trainer(model, arguments, pad, data)
        if audit is not None:
            attach(trainer, audit)
        trainer.train()
        return model

    return train


@pytest.mark.parametrize(
    ("make", "use_cache"), [(bert, False), pytest.param(llama, True, marks=pytest.mark.slow)]
)
def test_hugging_faces_trainer_shares_a_frozen_base_whatever_the_padding(make, use_cache, tmp_path):
    assert_shares_and_agrees(text_trainer(make, tmp_path, use_cache=use_cache))


@pytest.mark.slow
def test_a_frozen_base_is_shared_with_its_dropout(tmp_path):
    train = text_trainer(lambda transformers: bert(transformers, dropout=0.1), tmp_path)
    assert passes_saved(train, partial(Audit, 3), 6)[0] > 2.5
