"""Prints the memory that LoRA on distilgpt2 takes with a given number of shadows (Linux).

python -m tests.callbacks.huggingface.lora_memory 4
"""

import ctypes
import json
import resource
import sys
from tempfile import TemporaryDirectory

import psutil
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

from torchstab import Monitor, Swap
from torchstab.callbacks.huggingface import attach


class Measures(tf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        ctypes.CDLL(None).malloc_trim(0)
        self.held = psutil.Process().memory_info().rss


def measure(shadows):
    """In MB: what the process holds before the last step, which follows a check and a save."""
    tf.set_seed(0)
    model = tf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (8, 4))]
    options = {"max_steps": 5, "save_steps": 4, "per_device_train_batch_size": 2}
    with TemporaryDirectory() as folder:
        arguments = tf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
        trainer = tf.Trainer(
            model, arguments, train_dataset=examples, callbacks=[last := Measures()]
        )
        if shadows:
            attach(trainer, Monitor([Swap(number, 7) for number in range(shadows)]))
        trainer.train()
    sizes = [(p.requires_grad, p.nbytes / 1e6) for p in model.parameters()]
    return {
        "frozen": sum(size for trains, size in sizes if not trains),
        "adapters": sum(size for trains, size in sizes if trains),
        "held": last.held / 1e6,
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
