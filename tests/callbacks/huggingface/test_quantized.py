"""QLoRA with the real bitsandbytes, against plain runs."""

import weakref

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

from torchstab import Audit, Monitor, Stopping, Swap
from torchstab.callbacks.huggingface import attach

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers", "ignore:MatMul8bitLt")
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
FOUR = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
EIGHT = {"load_in_8bit": True}
CASES = [
    pytest.param((FOUR, "cpu"), id="4-bit"),
    pytest.param((EIGHT, "cpu"), id="8-bit", marks=pytest.mark.slow),
    pytest.param((FOUR, "cuda"), id="4-bit on a GPU", marks=ON_A_GPU),
    pytest.param((EIGHT, "cuda"), id="8-bit on a GPU", marks=ON_A_GPU),
]
TOKENS = torch.randint(1, 40, (24, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": int(row[-1] % 2)} for row in TOKENS]


@pytest.fixture(params=CASES)
def train(request, tmp_path):
    quantization, device = request.param
    # bitsandbytes pages only the state of 100,000 numbers or more.
    width, rank = (64, 2) if device == "cpu" else (512, 256)
    tf.set_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_attention_heads": 2}
    config = tf.LlamaConfig(vocab_size=40, num_hidden_layers=1, pad_token_id=0, **sizes)
    tf.LlamaForSequenceClassification(config).save_pretrained(tmp_path / "base")

    def train(*studies, rows=ROWS, resume=None, callbacks=None):
        tf.set_seed(0)
        base = tf.LlamaForSequenceClassification.from_pretrained(
            tmp_path / "base",
            quantization_config=tf.BitsAndBytesConfig(**quantization),
            device_map={"": device},
        )
        base = prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
        model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=rank))
        arguments = tf.TrainingArguments(
            tmp_path / "run",
            num_train_epochs=2,
            per_device_train_batch_size=8,
            learning_rate=1e-2,
            optim="paged_adamw_8bit",
            save_strategy="epoch",
            report_to="none",
            disable_tqdm=True,
            use_cpu=device == "cpu",
        )
        trainer = tf.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks)
        if studies:
            attach(trainer, *studies)
        trainer.train(resume and str(tmp_path / "run" / resume))
        return model

    return train


def assert_same_adapters(first, second):
    ours, theirs = (
        {name: p.cpu() for name, p in model.named_parameters() if p.requires_grad}
        for model in (first, second)
    )
    tolerance = 0 if next(second.parameters()).is_cpu else 1e-3
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def test_a_shadow_is_a_run_of_its_own_also_after_a_resume(train, tmp_path):
    swapped = train(rows=[ROWS[6] if index == 17 else row for index, row in enumerate(ROWS)])
    plain, monitor, resumed = train(), Monitor(Swap(17, 6)), Monitor(Swap(17, 6))
    assert_same_adapters(train(monitor), plain)
    assert_same_adapters(monitor.shadows[0], swapped)
    stored = torch.load(tmp_path / "run/checkpoint-3/torchstab.pt", weights_only=True)
    assert not any("absmax" in n for n in stored["Monitor"]["shadows"][0]["replica"]["state_dict"])
    assert_same_adapters(train(resumed, resume="checkpoint-3"), plain)
    assert_same_adapters(resumed.shadows[0], swapped)


def test_folds_hold_no_quantized_weights_of_their_own_and_a_stop_restores(train):
    audit, stopping, addresses = Audit(2), Stopping(), []
    find_audit = weakref.ref(audit)  # Else all that the audit holds is watched with the callback.

    class Looks(tf.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            for each in zip(*(m.parameters() for m in (model, *find_audit().shadows)), strict=True):
                if not each[0].requires_grad:
                    addresses.append({weight.data_ptr() for weight in each})

    train(audit, stopping, callbacks=[Looks()])
    assert {len(each) for each in addresses} == {1}
    assert 0 < audit.estimates()["loss"].value < 5
    assert {p.device.type for shadow in audit.shadows for p in shadow.parameters()} == {"cpu"}
