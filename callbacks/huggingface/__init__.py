"""Studies for `transformers.Trainer`. Needs the extra: `pip install '.[huggingface]'`."""

from torchstab.callbacks.huggingface.attachment import Attachment, attach

__all__ = ["Attachment", "attach"]
