import re
import shlex
from pathlib import Path

import torch

from tests.recipes.running import run
from torchstab.recipes.datasets.fashion_mnist import load_fashion_mnist
from torchstab.recipes.demo import Clothes


def test_the_demo_learns_finds_the_planted_labels_and_says_where_its_report_is(tmp_path, capsys):
    assert run("demo", "--epochs=2", "--logdir", tmp_path / "my runs") == 0
    output = capsys.readouterr().out
    assert re.search(r"Epoch 1: .*heldout_loss", output)
    assert float(re.search(r"test loss .* accuracy ([\d.]+)%", output)[1]) > 55
    assert int(re.search(r"(\d+) among the 100 most suspect", output)[1]) > 40  # 5 by chance.
    assert "<html" in Path(re.search(r"for a browser: (.*)", output)[1]).read_text("utf-8")
    assert shlex.split(output.splitlines()[-1])[-2:] == ["--logdir", str(tmp_path / "my runs")]


def test_exactly_the_planted_labels_are_wrong():
    images, labels = load_fashion_mnist("train")
    data = Clothes(images, labels, torch.Generator().manual_seed(0))
    assert torch.equal(data[:][1] != labels, data.is_wrong)
    assert data.is_wrong.sum() == 100
