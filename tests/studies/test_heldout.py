import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.measures.harness import Metered, X, Y, mlp
from torchstab import Swap
from torchstab.data.splitter import Block
from torchstab.measures.table import Detail
from torchstab.studies.heldout import HeldOut

KEYS = [[9, 2, 4], [30, 31]]


def held_out(step=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])):
    metered = Metered(step)
    blocks = [Block(Swap(keys, [0] * len(keys)), keys, [k // 4 for k in keys]) for keys in KEYS]
    metered.batches.clear()
    return HeldOut(metered.meter, metered.data, blocks), metered.batches


def shifted(by):
    model = mlp()
    model[0].bias.data += by
    return model


def test_each_shadow_is_scored_on_its_own_block():
    heldout, _ = held_out()
    heldout.detail = Detail.CLASSES
    shadows = [shifted(1), shifted(2)]
    table = heldout.of_shadows(shadows, check=0)
    assert table.keys == [9, 2, 4, 30, 31]
    assert (table.shadows.tolist(), table.units.tolist()) == ([0, 0, 0, 1, 1], [2, 0, 1, 7, 7])
    logits = torch.cat([model(X[keys]) for model, keys in zip(shadows, KEYS, strict=True)])
    assert_close(table.outputs, logits)
    assert_close(table.losses.float(), F.cross_entropy(logits, Y[table.keys], reduction="none"))


def test_a_table_is_taken_once_for_each_check_and_the_models_only_on_demand():
    heldout, batches = held_out()
    models = [mlp(), mlp()]
    assert heldout.of_shadows(models, 5) is heldout.of_shadows(models, 5)
    assert len(batches) == 2
    assert heldout.of_model(mlp(), 5) is heldout.of_model(mlp(), 5)
    assert len(batches) == 4
    heldout.of_shadows(models, 6)
    assert len(batches) == 6


def test_stored_weights_are_scored_without_touching_the_shadows():
    heldout, _ = held_out()
    stored, shadows = [shifted(1), shifted(2)], [mlp(), mlp()]
    table = heldout.score(shadows, lambda i, copy: copy.load_state_dict(stored[i].state_dict()))
    assert torch.equal(table.losses, heldout.score(stored).losses)
    assert torch.equal(shadows[0][0].bias, mlp()[0].bias)


def test_asking_for_own_losses_does_not_turn_a_root_mean_square_into_a_mean():
    heldout, _ = held_out(
        lambda model, batch: F.mse_loss(model(batch[0])[:, 0], batch[0][:, 0]) ** 0.5
    )
    before = heldout.of_model(mlp(), 0).mean
    heldout.detail = Detail.OWN_LOSSES
    assert heldout.of_model(mlp(), 1).mean == pytest.approx(before)


def test_the_model_gets_the_random_draws_that_each_shadow_had():
    heldout, _ = held_out(lambda model, batch: F.cross_entropy(model(batch[0].normal_()), batch[1]))
    shadows, model = heldout.of_shadows([mlp(), mlp()], 0), heldout.of_model(mlp(), 0)
    assert torch.equal(shadows.losses, model.losses)
