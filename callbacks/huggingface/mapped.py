"""`from_pretrained` maps a CPU model's weights from their file, and torch cannot share those."""

import torch
from torch import nn

_ALIGNMENT = 64


def own_frozen_weights(model: nn.Module) -> None:
    """Move frozen weights into torch's own memory, so that shadows need no copy of them.

    A product with a single row rounds by the address of the matrix, so each weight keeps its
    alignment. Old files have alignments that no shareable tensor can have. Of their weights, only
    those that always meet whole sequences give it up: a pooler may get a batch of one example.
    """
    mapped = [parameter for parameter in model.parameters() if _is_mapped(parameter)]
    if all(parameter.requires_grad for parameter in mapped):
        return
    meets_sequences = {
        parameter
        for module in model.modules()
        if isinstance(module, nn.ModuleList | nn.Embedding)
        for parameter in module.parameters()
        if not parameter.requires_grad
    }
    for parameter in mapped:  # All of them, or the file would stay in memory too.
        shift = parameter.data_ptr() % _ALIGNMENT
        offset, rest = divmod(shift, parameter.element_size())
        if not rest or parameter in meets_sequences:
            own = parameter.new_empty(offset + parameter.numel())[offset:]
        else:
            storage = torch.UntypedStorage(shift + parameter.nbytes)[shift:]
            own = parameter.new_empty(0).set_(storage)
        parameter.data = own.view_as(parameter).copy_(parameter.detach())


def _is_mapped(parameter: nn.Parameter) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    if not (is_plain and parameter.is_cpu and parameter.is_contiguous()):
        return False
    storage = parameter.untyped_storage()
    return not storage.resizable() and storage.nbytes() == parameter.nbytes
