"""Small projects for transformers.Trainer: random weights, made-up tokens, no network."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from tempfile import mkdtemp

import numpy as np
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_model
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.own_batches import own_batches
from torchstab import LeaveOut
from torchstab.callbacks.huggingface import attach

SIZE, LENGTH, VOCABULARY = 22, 6, 24
SPECIAL = {"pad_token": "[PAD]", "mask_token": "[MASK]", "eos_token": "[EOS]"}


def tokenizer():
    words = [*SPECIAL.values(), *(f"w{number}" for number in range(3, VOCABULARY))]
    vocabulary = {word: number for number, word in enumerate(words)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL)


def tokens(number, length=LENGTH):
    return np.random.default_rng(number).integers(3, VOCABULARY, length).tolist()


def sentence(number):
    ids = tokens(number)
    return {"input_ids": ids, "labels": ids[0] % 3}


def text(number):
    """The number of tokens that count differs from one example to the next."""
    ids, ignored = tokens(number), 1 + number % 4
    return {"input_ids": ids, "labels": [-100] * ignored + ids[ignored:]}


def bert(kind=tf.BertForSequenceClassification, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 16}
    options = {"num_labels": 3, "vocab_size": VOCABULARY} | sizes | options
    return kind(tf.BertConfig(num_hidden_layers=1, num_attention_heads=2, **options))


def gpt2(**options):
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    return tf.GPT2LMHeadModel(tf.GPT2Config(bos_token_id=2, eos_token_id=2, **sizes | options))


def loaded(model):
    """`model`, with weights that are mapped from a file, as a pretrained model's are."""
    folder = mkdtemp(dir=".")  # `save_pretrained` would write in the first process only.
    save_model(model, f"{folder}/model.safetensors", metadata={"format": "pt"})
    model.config.to_json_file(f"{folder}/config.json")
    return type(model).from_pretrained(folder)


def lora():
    config = LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, fan_in_fan_out=True)
    return get_peft_model(loaded(gpt2()), config)


@dataclass
class Project:
    model: Callable = bert
    example: Callable = sentence
    dataset: Callable = list
    trainer_class: Callable = tf.Trainer
    arguments_class: Callable = tf.TrainingArguments
    arguments: dict = field(default_factory=dict)
    parts: Callable = dict
    """Makes more of the trainer's arguments."""
    after_init: Callable = lambda trainer: None
    options: dict = field(default_factory=dict)
    """For every study."""
    mirror: tuple = ()
    size: int = SIZE

    def build(self, *studies, swap=None, folder=None, **arguments):
        """A new trainer. With `swap`, it really trains on the data of that swap's shadow."""
        tf.set_seed(0)
        pairs = getattr(swap, "pairs", {})
        defaults = {
            "num_train_epochs": 2,
            "per_device_train_batch_size": 4,
            "learning_rate": 0.02,
            "logging_steps": 4,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        arguments = defaults | self.arguments | arguments
        parts = self.parts()
        if "model_init" not in parts:
            parts["model"] = self.model()
        if callable(parts.get("optimizers")):
            parts["optimizers"] = parts["optimizers"](parts["model"])
        if arguments.get("eval_strategy") or "eval_on_start" in arguments:
            parts["eval_dataset"] = self.dataset([self.example(100 + n) for n in range(4)])
        trainer = self.trainer_class(
            args=self.arguments_class(output_dir=str(folder or mkdtemp(dir=".")), **arguments),
            train_dataset=self.dataset([self.example(pairs.get(n, n)) for n in range(self.size)]),
            **parts,
        )
        self.after_init(trainer)
        if isinstance(swap, LeaveOut):
            make = trainer.get_train_dataloader
            trainer.get_train_dataloader = lambda: own_batches(
                make(), swap, trainer.model, **self.options
            )
        if studies:
            attach(trainer, *studies, mirror=self.mirror)
        return trainer

    def train(self, *studies, resume=None, **arguments):
        trainer = self.build(*studies, **arguments)
        trainer.train(resume_from_checkpoint=resume and str(resume))
        return trainer


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def next_draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def own_rows(trainer):
    """What the trainer logged, less torchstab's rows and the timings."""
    return [
        {name: value for name, value in row.items() if not name.endswith(("runtime", "second"))}
        for row in trainer.state.log_history
        if not any("/" in name for name in row)
    ]
