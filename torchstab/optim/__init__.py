"""Optimizers whose stability is known, with their step-size schedules and batch samplers."""

from torchstab.optim.base import SolutionOptimizer
from torchstab.optim.heavy_ball import HeavyBall
from torchstab.optim.nag import NAG
from torchstab.optim.proximal_point import InnerSolve, ProximalPoint
from torchstab.optim.samplers import FixedBatchSampler, TwoPhaseBatchSampler
from torchstab.optim.schedulers import PowerDecayLR, ProximalLR
from torchstab.optim.sgld import SGLD

__all__ = [
    "NAG",
    "SGLD",
    "FixedBatchSampler",
    "HeavyBall",
    "InnerSolve",
    "PowerDecayLR",
    "ProximalLR",
    "ProximalPoint",
    "SolutionOptimizer",
    "TwoPhaseBatchSampler",
]
