"""`attach`: the one line that a Trainer's user adds, and the Trainers that it refuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import transformers
from accelerate import DistributedType
from transformers import Trainer, TrainerCallback
from transformers.utils import is_sagemaker_mp_enabled

from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.engine import Engine
from torchstab.callbacks.huggingface.internals import LiveTrainer
from torchstab.callbacks.huggingface.output import load_studies
from torchstab.callbacks.huggingface.run import TrainerRun
from torchstab.callbacks.huggingface.watching import state_of
from torchstab.errors import Problems
from torchstab.isolation.patches import Patches
from torchstab.isolation.randomness import RandomStreams
from torchstab.shadows.leaks import HookSpan
from torchstab.studies.study import Study

Mirror = Sequence[type[TrainerCallback] | TrainerCallback]
_WHOLE_COPY = "a shadow is a whole copy of the model, on CPU or GPU"
_REMEDY = "Train on one device, or on several with torchrun and plain DDP."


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
    trainer = cast(LiveTrainer, trainer)
    kinds = _mirrored_kinds(trainer, mirror if isinstance(mirror, Sequence) else [mirror])
    _require_supported(trainer)
    earlier = getattr(vars(trainer).get(internals.RUN), "func", None)
    attachment = earlier if isinstance(earlier, Attachment) else Attachment(trainer)
    attachment.studies = list(({type(s): s for s in attachment.studies} | by_kind).values())
    attachment.mirror += kinds
    return attachment


class Attachment:
    """What `attach` returns. It wraps the method in which a Trainer does one run."""

    def __init__(self, trainer: LiveTrainer) -> None:
        self.studies: list[Study] = []
        self.mirror: tuple[type, ...] = ()
        self._trainer = trainer
        self._patches = Patches()
        self._patches.wrap(trainer, internals.RUN, self)

    def __repr__(self) -> str:
        return f"Attachment({', '.join(study.name for study in self.studies)})"

    def remove(self) -> None:
        """Leave the trainer as it was before `attach`. The studies keep their results."""
        self._patches.undo()

    def __call__(self, train: Callable[..., Any], *args: Any, **options: Any) -> Any:
        trainer, patches = self._trainer, Patches()
        _require_supported(trainer)
        engines: list[Engine] = []

        # Only by now are the loader, the optimizer and the loggers there.
        def begin(on_train_begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            streams = RandomStreams(devices=[trainer.args.device])
            span = HookSpan(partial(state_of, trainer), streams)
            trainer.control = on_train_begin(*args, **kwargs)
            span.end()
            if (checkpoint := options.get("resume_from_checkpoint")) is not None:
                load_studies(self.studies, checkpoint)
            run = TrainerRun(trainer, self.mirror, patches, is_resumed=checkpoint is not None)
            engines.append(Engine(run, self.studies, options.get("trial")))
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


def _by_kind(studies: Sequence[object]) -> dict[type, Study]:
    if not studies:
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


def _require_supported(trainer: LiveTrainer) -> None:
    """Refuse, all at once, whatever keeps a copy of `trainer` from training as it does."""
    with Problems() as problems:
        if internals.MISSING:
            problems.refuse(
                f"torchstab cannot follow the Trainer of transformers {transformers.__version__}. "
                f"Install one that fits, in its checkout: pip install '.[huggingface]'."
            )
        for name in _ways_of_splitting(trainer):
            problems.refuse(f"torchstab does not support {name}: {_WHOLE_COPY}. {_REMEDY}")
        if any(parameter.is_meta for parameter in trainer.model.parameters()):
            problems.refuse(
                f"torchstab does not support weights that a device_map offloads: {_WHOLE_COPY}. "
                f"Load the model so that it fits on its devices."
            )
        if type(trainer.optimizer).__module__.startswith("torch.distributed"):
            problems.refuse(
                f"torchstab does not support {type(trainer.optimizer).__name__}, whose state is "
                f"spread over processes. Use the optimizer that it wraps."
            )


def _ways_of_splitting(trainer: LiveTrainer) -> list[str]:
    args, accelerator = trainer.args, trainer.accelerator
    kind, layout = accelerator.distributed_type, accelerator.parallelism_config
    is_used = {
        "DeepSpeed": trainer.is_deepspeed_enabled or args.deepspeed,
        "FSDP": trainer.is_fsdp_enabled or args.fsdp,
        "tensor, context or sequence parallelism": layout and layout.non_data_parallel_size > 1,
        "a model that was sharded as it was loaded": getattr(
            trainer, "is_distributed_loading_by_transformers", False
        ),
        "Megatron-LM": kind is DistributedType.MEGATRON_LM,
        "XLA": kind is DistributedType.XLA,
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    return [name for name, used in is_used.items() if used]


def _mirrored_kinds(trainer: LiveTrainer, named: Sequence[Any]) -> tuple[type, ...]:
    """The classes that `mirror=` names. A resume may build its callbacks anew."""
    kinds = tuple(item if isinstance(item, type) else type(item) for item in named)
    for item, kind in zip(named, kinds, strict=True):
        if not any(isinstance(own, kind) for own in trainer.callback_handler.callbacks):
            raise ValueError(f"mirror= names {item!r}, which is not among the Trainer's callbacks.")
        if internals.is_built_in(kind):
            raise ValueError(f"mirror= names {item!r}, which must run only once. Leave it out.")
    return kinds
