"""Where the results of a Trainer's run go."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, Trainer
from transformers.integrations import TensorBoardCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy, SaveStrategy

from torchstab import tags
from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.run import TrainerRun
from torchstab.dashboard.folders import Destination
from torchstab.errors import describe, warn
from torchstab.isolation.patches import Patches
from torchstab.studies.study import Study

STATE_FILE = "torchstab.pt"
"""Beside the Trainer's files in each checkpoint, which so loads without torchstab."""
PRIVATE_FOLDER = "_torchstab"
"""In `output_dir`. `push_to_hub` leaves out whatever there starts with an underscore."""
_PUSHED_CHECKPOINTS = (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS)


@dataclass
class TrainerOutput:
    """See `Output`.

    Attributes:
        log_dir: The folder of this run's checkpoints: `output_dir`, or a trial's folder in it.
        kept: The step of the weights that a study has restored, and their folder if any.
        restore_again: Puts those weights back, if a callback has since loaded others.
    """

    run: TrainerRun
    log_dir: Path
    kept: tuple[int, str | None] | None = None
    has_stopped: bool = False
    restore_again: Callable[[], None] = lambda: None

    @property
    def private_dir(self) -> Path:
        """The folder for all that torchstab writes, which no push uploads."""
        root = self.run.trainer.args.output_dir or ""
        return Path(root, PRIVATE_FOLDER, os.path.relpath(self.log_dir, root))

    @property
    def destination(self) -> Destination:
        callbacks = self.run.trainer.callback_handler.callbacks
        writer = next((c.tb_writer for c in callbacks if isinstance(c, TensorBoardCallback)), None)
        pushed = Path(self.run.trainer.args.output_dir or "").resolve()
        logs = "" if writer is None else os.fspath(writer.get_logdir())
        is_public = "://" not in logs and Path(logs).resolve().is_relative_to(pushed)
        return Destination(writer, str(self.private_dir), is_writer_public=is_public)

    def publish(self, readings: Mapping[str, float], step: int) -> None:
        trainer, patches = self.run.trainer, Patches()
        patches.set(trainer, "control", copy.copy(trainer.control))  # Logging clears `should_log`.
        patches.wrap(trainer.callback_handler, "call_event", self._hand_out)
        try:
            with self.run.surroundings.streams.preserved():
                # A subclass's `log` adds and clears the metrics that it keeps for its own rows.
                Trainer.log(trainer, dict(readings))
        finally:
            patches.undo()

    def request_stop(self) -> None:
        self.has_stopped = self.run.trainer.control.should_training_stop = True

    def hand_over(self, restore: Callable[[], None], step: int) -> str | None:
        restore()
        self.restore_again, self.kept = restore, (step, None)
        if self.run.trainer.args.save_strategy != SaveStrategy.NO:
            # Outside the Trainer's own checkpoints, which it rotates and resumes from.
            folder = str(self.private_dir / f"{PREFIX_CHECKPOINT_DIR}-{step}")
            internals.save_model(self.run.trainer, folder)
            self.kept = (step, folder)
        return self.kept[1]

    def save_studies(self, studies: Sequence[Study], in_step: bool) -> None:
        """Put the studies' state in this step's checkpoint, or aside if that will be uploaded."""
        args = self.run.trainer.args
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.run.trainer.state.global_step}"
        for aside in self.private_dir.glob(f"{PREFIX_CHECKPOINT_DIR}-*.pt"):
            if not (self.log_dir / aside.stem).exists():  # The Trainer has rotated it away.
                aside.unlink()
        # Of the checkpoints of a search's trials, `push_to_hub` leaves none out.
        is_pushed = self.private_dir.name != PRIVATE_FOLDER
        is_pushed |= args.push_to_hub and args.hub_strategy in _PUSHED_CHECKPOINTS
        path = self.private_dir / f"{name}.pt" if is_pushed else self.log_dir / name / STATE_FILE
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save({type(study).__name__: study.state_dict(in_step) for study in studies}, path)
        except (OSError, RuntimeError) as error:  # The user's own files must still be saved.
            path.unlink(missing_ok=True)
            cause = describe(error)
            warn(f"{path} could not be written ({cause}). Shadows will not resume from it.")

    def _hand_out(self, _: object, event: str, *arguments: Any, logs: Any) -> Any:
        """Takes the place of the callback handler's `call_event`, for a row of readings."""
        _, state, control = arguments
        shown = {tag: value for tag, value in logs.items() if tag in tags.ON_PROGRESS_BAR}
        for callback in self.run.trainer.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # It would put "train/" before each tag.
                for tag in filter(tags.is_ours, logs if callback.tb_writer else ()):
                    callback.tb_writer.add_scalar(tag, logs[tag], state.global_step)
            elif not isinstance(callback, PrinterCallback | ProgressCallback):
                self.run.events.show(callback, *arguments, logs=logs)
            elif shown:
                self.run.events.show(callback, *arguments, logs=shown | {"epoch": state.epoch})
        return control


def load_studies(studies: Sequence[Study], folder: str | os.PathLike[str]) -> None:
    """Take up what `save_studies` stored for a checkpoint's folder, if anything."""
    folder = Path(folder).resolve()
    name = f"{folder.name}.pt"
    places = (
        folder / STATE_FILE,
        folder.parent / PRIVATE_FOLDER / name,
        folder.parent.parent / PRIVATE_FOLDER / folder.parent.name / name,  # Of a trial.
    )
    if (path := next(filter(Path.exists, places), None)) is None:
        return
    try:
        states = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read ({describe(error)}). Resume from an earlier checkpoint, or "
            f"delete that file to start the shadows anew."
        ) from error
    for study in studies:
        study.load_state_dict(states.get(type(study).__name__, {}))
