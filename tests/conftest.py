import logging
import multiprocessing

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
# The models are tiny, and test processes run side by side.
torch.set_num_threads(1)
# From Python 3.14 workers start from a fork server, and each would import all this anew.
multiprocessing.set_forkserver_preload(["torchstab.callbacks", "tests.callbacks.data_setups"])


@pytest.fixture(autouse=True)
def quiet_lightning():
    for name in list(logging.root.manager.loggerDict):
        if "lightning" in name:
            logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture
def steady_dropout(monkeypatch):
    """A run on fewer rows draws as many random numbers, which is what guarantee C asks for."""
    import torch.nn.functional as F

    from tests.own_batches import with_one_draw

    for name in ("dropout", "scaled_dot_product_attention"):
        monkeypatch.setattr(F, name, with_one_draw(getattr(F, name)))
