"""Gaussian noise that is a function of a key, and fast on the CPU."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

# Blocks stay in the processor's cache between the passes over them.
_BLOCK = 1 << 19
# Below this size, calling a dozen tensor operations costs more than they save.
_SMALLEST_VECTORIZED = 1 << 13
_ANGLES = 1 << 14
_GOLDEN_STRIDE = 10125


def add_gaussian_noise(values: Tensor, std: float, key: tuple[int, ...]) -> None:
    """Add `std * N(0, I)` to a float32 or float64 tensor, the same noise for the same key."""
    seeds = np.random.SeedSequence(key[0], spawn_key=key[1:])
    if not values.is_cpu:
        generator = torch.Generator(values.device)
        generator.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))
        values.add_(values.new_empty(values.shape).normal_(generator=generator), alpha=std)
        return
    # torch's CPU generator is slower, and keeps 32 bits of a seed: long runs would repeat noise.
    bits = np.random.SFC64(seeds)
    if values.dtype is torch.float64 or values.numel() < _SMALLEST_VECTORIZED:
        noise = np.random.Generator(bits).standard_normal(values.shape)
        values.add_(torch.from_numpy(noise), alpha=std)
        return
    contiguous = values.contiguous()
    for block in contiguous.view(-1).split(_BLOCK):
        _add_box_muller(block, std, bits)
    if contiguous is not values:
        values.copy_(contiguous)


def _add_box_muller(block: Tensor, std: float, bits: np.random.BitGenerator) -> None:
    """Turn each random 32-bit word into a radius and an angle, and those into two normal draws."""
    pairs = (len(block) + 1) // 2
    words = torch.from_numpy(bits.random_raw((pairs + 1) // 2).view(np.int32))[:pairs]
    # With the sign bit set, word / -2**31 is uniform on (0, 1], fine enough to reach 6.5 sigma.
    values = words.bitwise_or_(-(2**31)).float()
    # The radius is sqrt(2 ln(1 / uniform)). This form of it takes the fewest and quickest passes.
    inverse_radius = torch.div(values.new_tensor(-(2.0**31)), values, out=values).log2_().rsqrt_()
    scale = std * math.sqrt(2 * math.log(2))
    angle = words.bitwise_and_(_ANGLES - 1)
    for half, table in zip((block[:pairs], block[pairs:]), _circle(), strict=True):
        size = len(half)
        half.addcdiv_(table.index_select(0, angle[:size]), inverse_radius[:size], value=scale)


@cache
def _circle() -> tuple[Tensor, Tensor]:
    """Cosines and sines of evenly spaced angles, which are quicker to look up than to compute.

    A word's high bits place the radius, and its low bits pick the angle, independently. The low
    bits also refine the radius, which shows only far out in the tail. Listing the angles in
    golden-ratio order spreads the points evenly there too.
    """
    angles = (np.arange(_ANGLES) * _GOLDEN_STRIDE % _ANGLES + 0.5) * (2 * math.pi / _ANGLES)
    return torch.from_numpy(np.cos(angles)).float(), torch.from_numpy(np.sin(angles)).float()
