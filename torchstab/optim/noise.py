"""Gaussian noise that is a function of a key, and fast on the CPU."""

import math

import numpy as np
import torch
from torch import Tensor

# Blocks stay in the processor's cache between the passes over them.
_BLOCK = 1 << 17
# Below this size, calling a dozen tensor operations costs more than they save.
_SMALLEST_VECTORIZED = 1 << 12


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
    """Turn each 64 random bits into a radius and an angle, and those into two normal draws."""
    pairs = (len(block) + 1) // 2
    integers = torch.from_numpy(bits.random_raw(pairs).view(np.int32))
    radius, angle = integers.float().view(2, pairs)
    # Uniform on (0, 1], in steps fine enough to reach 6.6 standard deviations.
    radius.abs_().add_(0.5).mul_(2.0**-31)
    radius.log_().neg_().sqrt_()
    angle.mul_(math.pi * 2.0**-31)
    rest = len(block) - pairs
    block[:pairs].addcmul_(radius, angle.cos(), value=std * math.sqrt(2))
    block[pairs:].addcmul_(radius[:rest], angle[:rest].sin_(), value=std * math.sqrt(2))
