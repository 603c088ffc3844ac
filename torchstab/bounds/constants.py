"""Estimate a loss's constants, and look for proof that it is not convex, from a few examples."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

ExampleLosses = Callable[[], Iterable[tuple[Tensor, Sequence[Tensor]]]]
"""Yields one example's differentiable loss at a time, with the parameters it was computed from.

Each call uses a throw-away copy of the model, the same examples and the same random draws, and
computes a loss only when it is asked for.
"""

# Positions on a random line through the start. Over one unit, a loss changes by its own size.
_NEAR = (-1.5, -0.4, 0.0, 0.4, 1.5)
_FAR, _FARTHEST = 30.0, 3000.0
_KRYLOV_STEPS = 6


@dataclass(frozen=True)
class LossConstants:
    """What a sample of examples shows. A sample can refute a property, but never prove it.

    Attributes:
        lipschitz_at_start: The largest gradient norm at the parameters as they stand.
        lipschitz: The largest gradient norm found anywhere; infinite if it keeps growing.
        smoothness: The largest curvature found; infinite if the loss has kinks.
        convex: Whether no example's loss was seen to curve downwards.
        quadratic: Whether every example's curvature was the same everywhere.
    """

    lipschitz_at_start: float
    lipschitz: float
    smoothness: float
    convex: bool
    quadratic: bool


@torch.enable_grad()
def largest_gradient_norm(example_losses: ExampleLosses) -> float:
    """The largest norm of one example's gradient, at the parameters as they stand."""
    norms = [_gradient(loss, params).norm() for loss, params in example_losses()]
    if not norms or not torch.stack(norms).isfinite().all():
        raise ValueError(
            "Cannot estimate the Lipschitz constant: the examples gave no finite gradients. "
            "Check the loss at the starting weights, or pass a number as lipschitz=."
        )
    return float(max(norms))


@torch.enable_grad()
def estimate_constants(example_losses: ExampleLosses) -> LossConstants:
    """Probe the examples' losses at the start, at zero, and along a random line through the start.

    This costs a few dozen backward passes for each example, and needs second derivatives. The
    constants are maxima over a sample, so they err on the low side.
    """
    at_start = largest_gradient_norm(example_losses)
    losses, parameters = zip(*((abs(x.item()), p) for x, p in example_losses()), strict=True)
    if len(losses) < 2:
        raise ValueError("Checking a loss's constants takes two examples or more; got one.")
    start = parameters_to_vector(parameters[0]).detach()
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(len(start), generator=generator).to(start)
    unit = max(1, float(np.mean(losses))) / (at_start or 1)
    tolerance = 10 * math.sqrt(torch.finfo(start.dtype).eps)

    def probe(point: Tensor, curvature: bool) -> np.ndarray:
        """For each example: loss, slope on the line, gradient norm, least and most curvature."""
        rows = []
        for loss, params in _losses_at(point, example_losses):
            gradient = _gradient(loss, params, create_graph=curvature)
            extremes = _curvature_range(gradient, params, direction) if curvature else (0, 0)
            gradient = gradient.detach()
            rows.append([loss.item(), (gradient @ direction).item(), gradient.norm(), *extremes])
        return np.array([[float(cell) for cell in row] for row in rows]).T

    offsets = unit * np.array([-_FARTHEST, -_FAR, *_NEAR, _FAR, _FARTHEST])
    near = np.abs(offsets) < unit * _FAR
    line = [
        probe(start + float(offset) * direction, bool(is_near))
        for offset, is_near in zip(offsets, near, strict=True)
    ]
    values, slopes, norms, least, most = np.stack(line, axis=1)
    # Logistic and softmax losses curve most near zero, which may be far from the line.
    *_, least_at_zero, most_at_zero = probe(torch.zeros_like(start), True)

    hessian = np.fmax(most.max(), np.fmax.reduce(most_at_zero))
    gaps = np.diff(offsets)[:, None]
    inner = near[:-1] & near[1:]
    with np.errstate(invalid="ignore"):
        chords, bends = np.diff(values, axis=0) / gaps, np.diff(slopes, axis=0) / gaps
        # A convex function's chord is between its slopes at the two ends.
        excess = np.maximum(slopes[:-1] - chords, chords - slopes[1:])[inner].max()
        downward = -np.fmin(least.min(), np.fmin.reduce(least_at_zero))
        steepest = np.abs(slopes[near]).max()
        convex = excess <= tolerance * steepest and downward <= tolerance * hessian
        quadratic = np.ptp(bends, axis=0).max() <= tolerance * np.abs(bends).max()
    # A kink bends the slope without showing in any Hessian.
    secant = bends[inner].max() / float(direction @ direction)
    smoothness = max(hessian, secant) if secant <= 2 * hessian else math.inf
    bounded = norms[[0, -1]].max() <= 5 * norms[1:-1].max() < math.inf
    lipschitz = max(at_start, norms.max()) if bounded else math.inf
    return LossConstants(
        at_start, float(lipschitz), float(smoothness), bool(convex), bool(quadratic)
    )


def _losses_at(
    point: Tensor, example_losses: ExampleLosses
) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """The first loss comes with the copy's parameters, too late to move them: it is left out."""
    items = iter(example_losses())
    _, parameters = next(items)
    with torch.no_grad():
        pieces = point.split([parameter.numel() for parameter in parameters])
        for parameter, piece in zip(parameters, pieces, strict=True):
            parameter.copy_(piece.view(parameter.shape))
    return items


def _gradient(output: Tensor, parameters: Sequence[Tensor], create_graph: bool = False) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(parameters_to_vector(parameters))
    pieces = torch.autograd.grad(
        output, parameters, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return torch.cat([piece.to_dense().reshape(-1) for piece in pieces])


def _curvature_range(
    gradient: Tensor, parameters: Sequence[Tensor], vector: Tensor
) -> tuple[float, float]:
    """The extreme eigenvalues of the Hessian on a small Krylov space, which bracket from inside."""
    basis, images = [vector / vector.norm()], []
    for _ in range(min(_KRYLOV_STEPS, len(vector))):
        image = _gradient(gradient @ basis[-1], parameters).detach()
        images.append(image)
        known = torch.stack(basis)
        rest = image - (known @ image) @ known
        if not rest.norm() > 1e-3 * image.norm():
            break
        rest = rest - (known @ rest) @ known
        basis.append(rest / rest.norm())
    projected = (torch.stack(basis[: len(images)]) @ torch.stack(images).T).cpu().double()
    if not projected.isfinite().all():
        return math.nan, math.nan
    eigenvalues = torch.linalg.eigvalsh(projected)
    return float(eigenvalues[0]), float(eigenvalues[-1])
