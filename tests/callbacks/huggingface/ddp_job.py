"""Run by torchrun, with two processes. Each asserts the guarantees for itself."""

import warnings

import pytest
import transformers as tf

from tests.callbacks.huggingface.projects import assert_same_weights
from tests.callbacks.huggingface.setups import CALLBACKS, MODELS, SETTINGS, STREAMS
from tests.callbacks.huggingface.test_attach import assert_stream_is_swapped
from tests.callbacks.huggingface.test_guarantees import assert_guarantees
from tests.callbacks.huggingface.uneven_ranks import assert_trainer_trains_on_the_remaining_examples
from torchstab import Audit, Monitor, StabilityWarning, Stopping, Swap, UnsupportedSetupError
from torchstab.dashboard import figures

figures.pictures = lambda *_, **__: {}  # They take longer than these runs.
warnings.simplefilter("error", StabilityWarning)
warnings.filterwarnings("ignore", "The held-out loss only tracks")
SETUPS = MODELS | SETTINGS | CALLBACKS

for name in ("accumulation", "lora", "resnet", "sft", "plateau"):
    project = SETUPS[name]
    project.arguments["ddp_backend"] = "gloo"
    assert_guarantees(project)

assert_trainer_trains_on_the_remaining_examples()

stream = STREAMS["torch"]
stream.arguments["ddp_backend"] = "gloo"
with pytest.raises(UnsupportedSetupError, match="dispatch_batches"):
    assert_stream_is_swapped(stream)
stream.arguments["accelerator_config"] = {"dispatch_batches": False}
assert_stream_is_swapped(stream)

project = MODELS["sequence_classification"]
arguments = {"num_train_epochs": 20, "save_strategy": "epoch", "ddp_backend": "gloo"}


def studies():
    return Stopping(patience=2, metric="loss", smooth=False), Monitor(Swap(17, 6)), Audit(folds=2)


whole, resumed = studies(), studies()
expected = project.train(*whole, folder="whole", **arguments)
assert expected.args.world_size == 2
assert expected.state.global_step < expected.state.max_steps
kept = tf.BertForSequenceClassification.from_pretrained(whole[0].best_model_path)
assert_same_weights(kept, expected.model)

trainer = project.train(*resumed, folder="resumed", resume="whole/checkpoint-3", **arguments)
assert_same_weights(trainer.model, expected.model)
assert [study.history for study in resumed] == [study.history for study in whole]
print("guarantees hold")
