from pathlib import Path

import torch

CLASSES = {0: "T-shirt", 1: "[red]trousers", 9: "bottine à lacets"}
FIRST = Path("runs/train/version_0")


def saved(run=FIRST):
    return torch.load(run / "model.pt", weights_only=True)


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)
