"""The models, settings and callbacks that the guarantees are tested on."""

import random
from functools import partial

import datasets
import torch
import torch.nn.functional as F
import transformers as tf

from tests.callbacks.huggingface.projects import (
    VOCABULARY,
    Project,
    bert,
    gpt2,
    loaded,
    lora,
    sentence,
    text,
    tokenizer,
    tokens,
)


def tagged(number):
    ids = tokens(number)
    return {"input_ids": ids, "labels": [-100, *(token % 3 for token in ids[1:])]}


def uneven(number):
    ids = tokens(number, 3 + number % 5)
    return {"input_ids": ids, "labels": ids[0] % 3}


def picture(number):
    pixels = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(number))
    return {"pixel_values": pixels, "labels": number % 3}


def partly_frozen():
    model = loaded(bert(hidden_size=64))
    model.bert.pooler.requires_grad_(False)
    model.bert.embeddings.requires_grad_(False)
    return model


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return tf.T5ForConditionalGeneration(config)


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    return tf.ResNetForImageClassification(tf.ResNetConfig(num_labels=3, **sizes))


def vit():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = tf.ViTConfig(num_labels=3, num_hidden_layers=1, num_attention_heads=2, **sizes)
    return tf.ViTForImageClassification(config)


class Weighted(tf.Trainer):
    """Has class weights, a count of its own that the loss depends on, and logs from its loss."""

    calls = 0
    penalty = 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 2.0, 0.5]))
        loss = loss + self.penalty * outputs.logits.square().mean()
        if model.training:
            self.calls += 1
            self.log({"weighted": loss.item()})
            loss = loss * (1 + 1 / self.calls)
        return (loss, outputs) if return_outputs else loss


def token_loss(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
    return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


def sft(**parts):
    from trl import SFTTrainer

    return SFTTrainer(processing_class=tokenizer(), **parts)


def sft_config(**arguments):
    from trl import SFTConfig

    return SFTConfig(bf16=False, **arguments)


def preference(number):
    prompt, chosen, rejected = (tokenizer().decode(tokens(3 * number + at, 3)) for at in range(3))
    return {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {rejected}"}


def dpo(**parts):
    from trl import DPOTrainer

    return DPOTrainer(ref_model=gpt2(), processing_class=tokenizer(), **parts)


def dpo_config(**arguments):
    from trl import DPOConfig

    return DPOConfig(bf16=False, **arguments)


def masking(**options):
    collator = tf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5, **options)
    return {"data_collator": collator}


def with_unused_columns(rows):
    return datasets.Dataset.from_list([row | {"source": "a text"} for row in rows])


MODELS = {
    "sequence_classification": Project(),
    "regression": Project(
        partial(bert, num_labels=1), lambda n: sentence(n) | {"labels": tokens(n)[0] / 10}
    ),
    "token_classification": Project(partial(bert, tf.BertForTokenClassification), tagged),
    "causal": Project(gpt2, text),
    "masked": Project(
        partial(bert, tf.BertForMaskedLM), lambda n: {"input_ids": tokens(n)}, parts=masking
    ),
    "sequence_to_sequence": Project(
        t5, text, trainer_class=tf.Seq2SeqTrainer, arguments_class=tf.Seq2SeqTrainingArguments
    ),
    "resnet": Project(resnet, picture),
    "vit": Project(vit, picture),
    "lora": Project(lora, text),
    "loaded_with_a_batch_of_one": Project(partly_frozen, size=21),
    "own_compute_loss": Project(trainer_class=Weighted),
    "compute_loss_func": Project(gpt2, text, parts=lambda: {"compute_loss_func": token_loss}),
    "model_init": Project(parts=lambda: {"model_init": lambda: bert()}),
    "dpo": Project(gpt2, preference, datasets.Dataset.from_list, dpo, dpo_config),
    "sft": Project(
        gpt2,
        lambda n: {"input_ids": tokens(n)},
        datasets.Dataset.from_list,
        trainer_class=sft,
        arguments_class=sft_config,
    ),
}


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def scale_the_loss(trainer):
    """As fp16 does on a GPU. The first steps overflow, and are skipped."""
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    trainer.args.max_grad_norm = 0


class FitsFour(tf.Trainer):
    def training_step(self, model, inputs, *more):
        if len(inputs["labels"]) > 4:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(model, inputs, *more)


PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5},
    "eval_strategy": "steps",
    "eval_steps": 1,
}
SETTINGS = {
    "accumulation": Project(gpt2, text, arguments={"gradient_accumulation_steps": 4}),
    "clipping_and_cosine": Project(
        arguments={"max_grad_norm": 0.01, "lr_scheduler_type": "cosine", "warmup_steps": 3}
    ),
    "usual_settings": Project(
        dataset=with_unused_columns,
        arguments={
            "max_grad_norm": 0.01,
            "lr_scheduler_type": "cosine",
            "bf16": True,
            "dataloader_num_workers": 1,
            "train_sampling_strategy": "group_by_length",
        },
    ),
    "bf16": Project(arguments={"bf16": True}),
    "gradient_checkpointing": Project(lora, text, arguments={"gradient_checkpointing": True}),
    "plateau": Project(arguments=PLATEAU),
    "own_optimizer": Project(parts=lambda: {"optimizers": sgd}),
    "schedule_free": Project(
        arguments={
            "optim": "schedule_free_adamw",
            "lr_scheduler_type": "constant",
            "eval_strategy": "epoch",
        }
    ),
    "label_smoothing_and_neftune": Project(
        arguments={"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5.0}
    ),
    "workers": Project(
        arguments={"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    ),
    "group_by_length": Project(arguments={"train_sampling_strategy": "group_by_length"}),
    "padding": Project(
        partial(bert, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0),
        uneven,
        parts=lambda: {"processing_class": tokenizer()},
    ),
    "unused_columns": Project(dataset=with_unused_columns),
    "auto_find_batch_size": Project(
        trainer_class=FitsFour,
        arguments={"auto_find_batch_size": True, "per_device_train_batch_size": 5},
    ),
    "loss_scaling": Project(after_init=scale_the_loss),
    "max_steps": Project(arguments={"max_steps": 9}),
    "evaluation_that_draws": Project(
        partial(bert, tf.BertForMaskedLM),
        lambda n: {"input_ids": tokens(n)},
        parts=masking,
        arguments={"eval_strategy": "steps", "eval_steps": 5, "eval_on_start": True},
    ),
}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def streamed(dataset):
    arguments = {"max_steps": 8, "gradient_accumulation_steps": 2}
    return Project(bert, lambda n: sentence(n) | {"id": n}, dataset, arguments=arguments)


STREAMS = {
    "torch": streamed(Stream),
    "datasets": streamed(lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()),
}


class Draws(tf.TrainerCallback):
    def on_step_begin(self, *_, **__):
        torch.rand(2)

    def on_log(self, *_, **__):
        torch.rand(1)
        random.random()


class Freezes(tf.TrainerCallback):
    is_done = False

    def on_epoch_begin(self, args, state, control, model, **_):
        if state.epoch >= 1 and not self.is_done:
            model.bert.embeddings.requires_grad_(False)
            self.is_done = True


class AddsNoise(tf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.classifier.weight.grad += torch.randn_like(model.classifier.weight)


class Ramps(tf.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, args, state, control, **_):
        self.trainer.penalty = 0.1 * max(state.global_step - 5, 0)


class ShrinksByEvaluation(tf.TrainerCallback):
    def on_evaluate(self, args, state, control, model, metrics, **_):
        model.classifier.weight.data /= metrics["eval_loss"]


class Averages(tf.TrainerCallback):
    """Remembers weights for an epoch before it changes any."""

    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, model, **_):
        self.seen.append(model.classifier.weight.detach().clone())

    def on_epoch_end(self, args, state, control, model, **_):
        model.classifier.weight.data.copy_(torch.stack(self.seen).mean(0))


class Evaluates(tf.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_epoch_end(self, *_, **__):
        self.trainer.evaluate(self.trainer.train_dataset[:4], metric_key_prefix="train")


class EndsEpochEarly(tf.TrainerCallback):
    def on_substep_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 4


class Distills(tf.Trainer):
    def __init__(self, **parts):
        super().__init__(**parts, callbacks=[UpdatesTeacher(self)])
        self.teacher = bert().eval().requires_grad_(False)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return outputs.loss + (outputs.logits - self.teacher(**inputs).logits).square().mean()


class UpdatesTeacher(Ramps):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 7:
            self.trainer.teacher.load_state_dict(model.state_dict())


def closure_that_a_callback_sets():
    weight = 1.0

    def loss(outputs, labels, num_items_in_batch):
        return weight * F.cross_entropy(outputs.logits, labels)

    class Sets(tf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            nonlocal weight
            weight = 1.0 if state.global_step < 7 else 0.1

    return {"compute_loss_func": loss, "callbacks": [Sets()]}


SCHEDULE = {}


class ReadsGlobal(tf.Trainer):
    def compute_loss(self, model, inputs, **options):
        return SCHEDULE.get("weight", 1.0) * super().compute_loss(model, inputs, **options)


class SetsGlobal(tf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        SCHEDULE["weight"] = 1.0 if state.global_step < 7 else 0.1


trainer = None


class UsesGlobalTrainer(tf.TrainerCallback):
    def on_epoch_end(self, *_, **__):
        trainer.model.classifier.weight.data *= 0.5


def calling(*callbacks, **options):
    return Project(parts=lambda: {"callbacks": [make() for make in callbacks]}, **options)


CALLBACKS = {
    "draws": calling(Draws),
    "freezes": calling(Freezes),
    "adds_noise": calling(Draws, AddsNoise),
    "ramps": Project(trainer_class=Weighted, after_init=lambda t: t.add_callback(Ramps(t))),
    "shrinks_by_evaluation": calling(ShrinksByEvaluation, arguments={"eval_strategy": "epoch"}),
    "updates_teacher": Project(trainer_class=Distills),
    "sets_closure": Project(parts=closure_that_a_callback_sets),
    "sets_global": calling(SetsGlobal, trainer_class=ReadsGlobal),
    "uses_global_trainer": calling(
        UsesGlobalTrainer, after_init=lambda own: globals().update(trainer=own)
    ),
    "averages": calling(Averages),
    "evaluates": Project(after_init=lambda t: t.add_callback(Evaluates(t))),
    "ends_epoch_early": calling(
        EndsEpochEarly, arguments={"gradient_accumulation_steps": 2, "num_train_epochs": 3}
    ),
}
