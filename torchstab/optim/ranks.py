"""One inner solve over several ranks: rank 0 decides, and the others evaluate where it says.

Ranks that each ran the solver could round a dot product differently, disagree on a line search,
and then wait for each other for ever.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from torchstab.optim.quasi_newton import Evaluation

Evaluate = Callable[[Tensor], Evaluation]
# The point found, and numbers that describe the solve.
Outcome = tuple[Tensor, list[float]]

_EVALUATE, _FINISH = 0.0, 1.0
_REPORT_SIZE = 3


def solve_on_first_rank(
    solver: Callable[[Evaluate], Outcome], evaluate: Evaluate, start: Tensor
) -> Outcome:
    """Run `solver` on rank 0 with every rank evaluating, and return its outcome everywhere."""

    def evaluate_everywhere(x: Tensor) -> Evaluation:
        _broadcast(x, [_EVALUATE] * (1 + _REPORT_SIZE))
        return evaluate(x)

    if dist.get_rank() == 0:
        x, report = solver(evaluate_everywhere)
        _broadcast(x, [_FINISH, *report])
        return x, report
    x = torch.empty_like(start)
    while True:
        order, *report = _broadcast(x, [0.0] * (1 + _REPORT_SIZE))
        if order == _FINISH:
            return x, report
        evaluate(x)


def mean_over_ranks(number: float, device: torch.device) -> float:
    """The mean of each rank's `number`, to the same bits on every rank."""
    own = _as_bits([number], device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    return sum(_as_numbers(torch.cat(gathered))) / len(gathered)


def _broadcast(x: Tensor, numbers: list[float]) -> list[float]:
    header = _as_bits(numbers, x.device)
    dist.broadcast(header, src=0)
    dist.broadcast(x, src=0)
    return _as_numbers(header)


def _as_bits(numbers: list[float], device: torch.device) -> Tensor:
    """Not every device has float64, so numbers travel as integers."""
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").view(torch.int64).to(device)


def _as_numbers(bits: Tensor) -> list[float]:
    return bits.cpu().view(torch.float64).tolist()
