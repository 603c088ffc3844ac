from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from torchstab.recipes.train import classifier as classifier_module
from torchstab.recipes.train.images import ImageSet
from torchstab.recipes.train.learner import Learner
from torchstab.recipes.train.networks import Start, build_classifier, find_start

THREE_CLASSES = ImageSet([], ["a", "b", "c"], typical_side=28, digest="")


def test_pretrained_weights_come_with_their_own_preprocessing():
    weights = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    state = torchvision.models.shufflenet_v2_x0_5().state_dict()
    Path("torch/hub/checkpoints").mkdir(parents=True)
    torch.save(state, Path("torch/hub/checkpoints", Path(weights.url).name))
    built = build_classifier(find_start("shufflenet_v2_x0_5", "default"), THREE_CLASSES, None)
    assert torch.equal(built.network.conv5[0].weight, state["conv5.0.weight"])
    assert built.network.fc.out_features == 3
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="uint8"))
    torch.testing.assert_close(built.preprocessing.transform()(image), weights.transforms()(image))


@pytest.mark.parametrize(("classes", "keeps_head"), [("abc", True), ("xyz", False)])
def test_a_saved_model_keeps_its_head_only_for_the_same_classes(classes, keeps_head):
    first = build_classifier(Start("squeezenet1_1"), THREE_CLASSES, None)
    first.save(Path("model.pt"))
    data = ImageSet([], list(classes), typical_side=100, digest="")
    second = build_classifier(find_start(None, "model.pt"), data, None)
    assert second.preprocessing == first.preprocessing
    old, new = first.network.state_dict(), second.network.state_dict()
    assert torch.equal(old["features.0.weight"], new["features.0.weight"])
    assert torch.equal(old["classifier.1.weight"], new["classifier.1.weight"]) == keeps_head


def test_a_training_scripts_checkpoint_loads_and_only_into_its_own_network():
    state = torchvision.models.mnasnet0_5().state_dict()
    torch.save({"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}}, "last.pth")
    built = build_classifier(find_start("mnasnet0_5", "last.pth"), THREE_CLASSES, 32)
    assert torch.equal(built.network.layers[0].weight, state["layers.0.weight"])
    with pytest.raises(ValueError, match="does not fit squeezenet1_1"):
        build_classifier(find_start("squeezenet1_1", "last.pth"), THREE_CLASSES, 32)


def test_auxiliary_heads_are_replaced_and_trained():
    torch.save(torchvision.models.googlenet(init_weights=False).state_dict(), "start.pth")
    network = build_classifier(find_start("googlenet", "start.pth"), THREE_CLASSES, 32).network
    learner = Learner(network, "googlenet", settings=None)
    learner.log = lambda *args, **kwargs: None
    learner.training_step((torch.randn(2, 3, 32, 32), torch.tensor([0, 2])), 0).backward()
    for head in (network.fc, network.aux1.fc2, network.aux2.fc2):
        assert head.bias.grad.count_nonzero() == 3


def test_a_vision_transformer_takes_its_weights_to_another_size(monkeypatch):
    def small(name, image_size, num_classes):
        return torchvision.models.VisionTransformer(
            image_size, 16, 1, 1, 8, 8, num_classes=num_classes
        )

    monkeypatch.setattr(classifier_module, "get_model", small)
    state = small("", 224, 1000).state_dict()
    state["encoder.pos_embedding"].fill_(0.5)
    torch.save(state, "start.pth")
    network = build_classifier(find_start("vit_b_16", "start.pth"), THREE_CLASSES, 32).network
    torch.testing.assert_close(network.encoder.pos_embedding.data, torch.full((1, 5, 8), 0.5))
    with pytest.raises(ValueError, match="cannot take images of 40 pixels"):
        build_classifier(Start("vit_b_16"), THREE_CLASSES, 40)
