"""Which Trainers shadows can follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import transformers
from accelerate import DistributedType
from transformers.utils import is_sagemaker_mp_enabled

from torchstab.callbacks.huggingface import internals
from torchstab.callbacks.huggingface.internals import LiveTrainer
from torchstab.errors import Problems

_WHOLE_COPY = "a shadow is a whole copy of the model, on CPU or GPU"
_REMEDY = "Train on one device, or on several with torchrun and plain DDP."


def require_supported(trainer: LiveTrainer) -> None:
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


def mirrored_kinds(trainer: LiveTrainer, named: Sequence[Any]) -> tuple[type, ...]:
    """The classes that `mirror=` names. A resume may build its callbacks anew."""
    kinds = tuple(item if isinstance(item, type) else type(item) for item in named)
    for item, kind in zip(named, kinds, strict=True):
        if not any(isinstance(own, kind) for own in trainer.callback_handler.callbacks):
            raise ValueError(f"mirror= names {item!r}, which is not among the Trainer's callbacks.")
        if is_built_in(kind):
            raise ValueError(f"mirror= names {item!r}, which must run only once. Leave it out.")
    return kinds


def is_built_in(code: object) -> bool:
    """Whether a class or a function is transformers' own."""
    return (getattr(code, "__module__", None) or "").startswith("transformers.")
