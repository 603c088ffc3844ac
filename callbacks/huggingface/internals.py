"""Every private name of transformers and accelerate that shadows rely on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from accelerate.data_loader import DataLoaderAdapter
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedTokenizerBase, Trainer
from transformers.trainer_utils import TrainerMemoryTracker

from torchstab.isolation.copying import Forker

RUN = "_inner_training_loop"
"""One whole run: each `train`, each trial of a search, each try at a batch size."""
EPOCH = "_run_epoch"
REPORT = "_maybe_log_save_evaluate"
"""Logs, evaluates and saves, in this order, as `trainer.control` asks."""
EVALUATE = "_evaluate"
SAVE = "_save_checkpoint"
END = "_finalize_training"
LOAD_BEST = "_load_best_model"
RANK_QUESTIONS = ("is_world_process_zero", "is_local_process_zero")
MISSING = [
    name
    for name in (RUN, EPOCH, REPORT, EVALUATE, SAVE, END, LOAD_BEST)
    if not hasattr(Trainer, name)
]
OPAQUE = (Trainer, PreTrainedTokenizerBase)
"""What a callback may refer to, and has not learnt anything by."""


class LiveTrainer(Trainer):
    """For annotations only: a Trainer whose optional parts are there, as they are in a run."""

    model: nn.Module
    model_wrapped: nn.Module
    optimizer: Optimizer
    lr_scheduler: LRScheduler  # type: ignore[assignment]


@dataclass
class StepLog:
    """What a step hands to the logging that follows it."""

    grad_norm: Any = None
    learning_rate: float | None = None

    def keep(
        self, tr_loss: Any, grad_norm: Any, *_: Any, learning_rate: float | None = None
    ) -> None:
        """Takes the place of `REPORT`, which can then be run later."""
        self.grad_norm, self.learning_rate = grad_norm, learning_rate

    def run(self, trainer: Trainer) -> None:
        """Do what `trainer.control` asks."""
        getattr(type(trainer), REPORT)(
            trainer,
            trainer._tr_loss,
            self.grad_norm,
            trainer.model_wrapped,
            None,
            int(trainer.state.epoch or 0),
            None,
            None,
            learning_rate=self.learning_rate,
        )


def is_built_in(code: object) -> bool:
    """Whether a class or a function is transformers' own."""
    return (getattr(code, "__module__", None) or "").startswith("transformers.")


def train_on(trainer: Trainer, batches: list[Any]) -> None:
    """One optimizer step, as an epoch that has only these batches."""
    getattr(trainer, EPOCH)(
        model=trainer.model_wrapped,
        epoch=0,
        train_dataloader=batches,
        steps_in_epoch=len(batches),
        num_update_steps_per_epoch=1,
        trial=None,
        ignore_keys_for_eval=None,
        start_time=None,
        resume_from_checkpoint=None,
        epochs_trained=0,
        steps_trained_in_current_epoch=0,
    )


def evaluate(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Evaluate as the loop does, outside any search."""
    trainer._determine_best_metric(getattr(trainer, EVALUATE)(None, *args, **kwargs), None)


def optimizer_layers(trainer: Trainer) -> list[Any]:
    """accelerate's wrappers, one for each call of `train`, and last the optimizer itself."""
    layers = [trainer.optimizer]
    while isinstance(layers[-1], AcceleratedOptimizer):
        layers.append(layers[-1].optimizer)
    return layers


def save_model(trainer: Trainer, folder: str) -> None:
    """Save the model as a checkpoint does: without pushing it to the Hub."""
    trainer.save_model(folder, _internal_call=True)


def output_dir(trainer: Trainer, trial: Any) -> str:
    """The folder of this run's checkpoints. Each trial of a search has its own."""
    return trainer._get_output_dir(trial)


def prepare_inputs(trainer: Trainer, batch: Any) -> Any:
    """A loader's batch as `compute_loss` gets it."""
    return trainer._prepare_inputs(batch)


def count_items(trainer: Trainer, batch: Any) -> Any:
    """The `num_items_in_batch` of a batch that is a step by itself."""
    return trainer._get_num_items_in_batch([batch], trainer.args.device)


def exclude_from(trainer: Trainer, forker: Forker) -> None:
    """Tell `forker` which parts of the trainer to share, and which to replace."""
    accelerator, wrappers = trainer.accelerator, optimizer_layers(trainer)[:-1]
    for shared in (
        *(trainer.train_dataset, trainer.eval_dataset, trainer.data_collator),
        *(trainer.processing_class, trainer.model_init),
        *(vars(trainer).get(RUN), getattr(trainer, "_trial", None)),
        # Each of these is a view of a state that accelerate keeps once for the whole process.
        *(accelerator.state, accelerator.gradient_state, trainer.args.distributed_state),
        *(state for each in wrappers for state in (each.accelerator_state, each.gradient_state)),
    ):
        forker.substitute(shared, shared)
    forker.substitute(trainer._memory_tracker, TrainerMemoryTracker(skip_memory_metrics=True))
    forker.substitute(trainer.callback_handler.callbacks, [])
    forker.substitute(vars(trainer.callback_handler).get("call_event"), None)
    for loader in accelerator._dataloaders:
        if issubclass(type(loader), DataLoaderAdapter):
            forker.by_attributes(loader)  # Its constructor reads packages' metadata from the disk.
    forker.by_attributes(accelerator)  # Its own `__deepcopy__` returns the original.
