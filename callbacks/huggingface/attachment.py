"""`attach`: the one line that a Trainer's user adds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from transformers import Trainer, TrainerCallback

from torchstab.callbacks.huggingface import internals, support
from torchstab.callbacks.huggingface.engine import Engine
from torchstab.callbacks.huggingface.watching import state_of
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomStreams
from torchstab.shadows.leaks import HookSpan
from torchstab.studies.study import Study

Mirror = Sequence[type[TrainerCallback] | TrainerCallback]


def attach(trainer: Trainer, *studies: Study, mirror: Mirror = ()) -> Attachment:
    """Run `studies` in every later `trainer.train()`.

    A further call adds its studies, each in the place of an earlier one of its kind.

    Args:
        trainer: A `transformers.Trainer`, or one of a subclass.
        studies: A `Monitor`, a `Stopping`, an `Audit`, or several kinds together.
        mirror: Callbacks, or their classes, that each shadow runs its own copy of from the start.
            Needed only for one that changes training from what it has seen of the model before.

    Returns:
        A handle whose `remove()` takes the studies off again.

    Raises:
        UnsupportedSetupError: If the model is sharded, as by FSDP or DeepSpeed.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"attach takes a transformers.Trainer first; got {type(trainer).__name__}. For "
            f"Lightning, pass the callbacks of torchstab.callbacks to its Trainer."
        )
    by_kind = _by_kind([getattr(study, "study", study) for study in studies])
    trainer = cast(internals.LiveTrainer, trainer)
    kinds = support.mirrored_kinds(trainer, mirror if isinstance(mirror, Sequence) else [mirror])
    support.require_supported(trainer)
    earlier = getattr(vars(trainer).get(internals.RUN), "func", None)
    attachment = earlier if isinstance(earlier, Attachment) else Attachment(trainer)
    attachment.studies = list((_by_kind(attachment.studies, least=0) | by_kind).values())
    attachment.mirror += kinds
    return attachment


class Attachment:
    """What `attach` returns. It wraps the method in which a Trainer does one run."""

    def __init__(self, trainer: Trainer) -> None:
        self.studies: list[Study] = []
        self.mirror: tuple[type, ...] = ()
        self._trainer = cast(internals.LiveTrainer, trainer)
        self._patches = Patches()
        self._patches.wrap(trainer, internals.RUN, self)

    def __repr__(self) -> str:
        return f"Attachment({', '.join(study.name for study in self.studies)})"

    def remove(self) -> None:
        """Leave the trainer as it was before `attach`. The studies keep their results."""
        self._patches.undo()

    def __call__(self, train: Callable[..., Any], *args: Any, **options: Any) -> Any:
        trainer, patches = self._trainer, Patches()
        support.require_supported(trainer)
        engines: list[Engine] = []

        # Only by now are the loader, the optimizer and the loggers there.
        def begin(on_train_begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            streams = RandomStreams(devices=[trainer.args.device])
            span = HookSpan(partial(state_of, trainer), streams)
            trainer.control = on_train_begin(*args, **kwargs)
            span.end()
            checkpoint, trial = options.get("resume_from_checkpoint"), options.get("trial")
            engines.append(Engine(trainer, self.studies, self.mirror, patches, checkpoint, trial))
            engines[0].start(span)
            return trainer.control

        patches.wrap(trainer.callback_handler, "on_train_begin", begin)
        try:
            return train(*args, **options)
        except BaseException as error:
            for engine in engines:
                engine.close(error)
                engine.point_to_kept()
            raise
        finally:
            patches.undo()


def _by_kind(studies: Sequence[object], least: int = 1) -> dict[type, Study]:
    if len(studies) < least:
        raise ValueError("attach needs a study, as in attach(trainer, Stopping()).")
    by_kind: dict[type, Study] = {}
    for study in studies:
        if not isinstance(study, Study):
            raise TypeError(
                f"attach takes studies such as Monitor(), Stopping() or Audit(); got {study!r}."
            )
        if type(study) in by_kind:
            raise ValueError(f"attach got {type(study).__name__} twice. Pass one of each kind.")
        by_kind[type(study)] = study
    return by_kind
