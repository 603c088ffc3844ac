"""Two processes under torchrun, and pretrained models, which are downloaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers as tf
from peft import LoraConfig, get_peft_model

from tests.callbacks.huggingface.projects import Project, assert_same_weights
from torchstab import Stopping, Swap

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
LINES = [line for line in (ROOT / "LICENSE").read_text().splitlines() if len(line) > 50]


def test_guarantees_hold_under_torchrun():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = ["--nproc-per-node=2", "-m", "tests.callbacks.huggingface.ddp_job"]
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, *launch, *job], env=environment, capture_output=True, text=True
    )
    assert done.stdout.count("guarantees hold") == 2, done.stderr[-6000:]


def encoder(name):
    return tf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)


def adapted(name):
    config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    return get_peft_model(tf.AutoModelForCausalLM.from_pretrained(name), config)


@pytest.mark.parametrize(
    ("name", "load"),
    [("sentence-transformers/all-MiniLM-L6-v2", encoder), ("distilbert/distilgpt2", adapted)],
)
def test_a_pretrained_models_shadow_equals_a_separate_run(name, load):
    tokenizer = tf.AutoTokenizer.from_pretrained(name)

    def example(number):
        ids = tokenizer(LINES[number])["input_ids"][:8]
        return {"input_ids": ids, "labels": number % 2 if load is encoder else ids}

    project = Project(lambda: load(name), example, arguments={"learning_rate": 1e-4}, size=8)
    stopping = Stopping(block=Swap([1, 2, 5], [3, 4, 6]), restore_best=False, patience=100)
    assert_same_weights(project.train(stopping).model, project.train().model)
    assert_same_weights(stopping.shadows[0], project.train(swap=stopping.swaps[0]).model)
    assert stopping.history["early_stopping/heldout_loss"]
