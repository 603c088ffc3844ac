"""A callback holds a study, and stays the user's own when a library copies it."""

import copy
import inspect
import pydoc

import pytest

from tests.callbacks.projects import assert_same_weights, fit
from torchstab import Audit, Monitor, Stopping, UnsupportedSetupError
from torchstab.callbacks import StabilityAudit, StabilityEarlyStopping, StabilityMonitor

PAIRS = [(StabilityMonitor, Monitor), (StabilityEarlyStopping, Stopping), (StabilityAudit, Audit)]


@pytest.mark.parametrize(("callback", "study"), PAIRS)
def test_a_callback_takes_and_documents_its_studys_arguments_and_two_more(callback, study):
    def defaults(cls):
        return {name: p.default for name, p in inspect.signature(cls).parameters.items()}

    assert defaults(callback) == defaults(study) | {"mirror": (), "loader": 0}
    shown = pydoc.render_doc(callback, renderer=pydoc.plaintext)
    assert [name for name in defaults(callback) if f" {name}: " not in shown] == []
    assert isinstance(callback().study, study)


def test_setting_an_attribute_sets_the_studys():
    callback = StabilityEarlyStopping()
    callback.restore_best = False
    fit(callback)
    assert callback.kept_step is None


def test_results_reach_the_callbacks_that_a_library_deep_copied():
    held, direct = ([kind() for kind, _ in PAIRS] for _ in range(2))
    fit(*copy.deepcopy(copy.deepcopy(held)), max_epochs=5)
    fit(*direct, max_epochs=5)
    assert held[0].summary() == direct[0].summary()
    assert held[1].reason == direct[1].reason
    assert held[2].examples().equals(direct[2].examples())
    assert_same_weights(held[0].shadows[0], direct[0].shadows[0])


def test_a_fitted_callback_keeps_its_results_when_its_copy_is_fitted():
    first = StabilityMonitor()
    fit(first)
    history, second = copy.deepcopy(first.history), copy.deepcopy(first)
    fit(second, seed=1)
    assert first.history == history != second.history


def test_hugging_faces_trainer_is_told_to_use_attach():
    from transformers.trainer_callback import CallbackHandler

    handler = CallbackHandler([StabilityEarlyStopping()], None, None, None, None)
    with pytest.raises(UnsupportedSetupError, match=r"attach\(trainer, Stopping\(\)\)"):
        handler.on_init_end(None, None, None)
