"""The minibatch stochastic proximal point method."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchstab.errors import require_count, require_number
from torchstab.optim.base import (
    Closure,
    Group,
    SolutionOptimizer,
    check_real_and_whole,
    spans_ranks,
)
from torchstab.optim.batch_loss import BatchLoss
from torchstab.optim.quasi_newton import Evaluation, InnerProblem, solve
from torchstab.optim.ranks import Evaluate, Outcome, solve_on_first_rank

# All groups are solved as one problem, so these cannot differ between them.
_SHARED_OPTIONS = ("max_iter", "tol", "restart_after", "sync_ranks")


class InnerSolve(NamedTuple):
    """How one step's inner problem was solved.

    Attributes:
        iterations: Quasi-Newton iterations.
        evaluations: Calls of the closure.
        error: `lr |s|^2 / 2` for the least subgradient `s` at the new point. For a convex loss,
            the inner objective is at most this far above its minimum.
        tolerance: The error that the step aimed for.
    """

    iterations: int
    evaluations: int
    error: float
    tolerance: float

    @property
    def converged(self) -> bool:
        """Whether the tolerance was met before `max_iter`, rounding or a kink ended the solve."""
        return self.error <= self.tolerance


class ProximalPoint(SolutionOptimizer):
    """Proximal point: each step minimizes the batch's loss near the current parameters.

        x <- argmin loss(z) + l1 |z|_1 + weight_decay |z|^2 / 2 + |z - x|^2 / (2 lr)

    A small `lr` gives SGD's step, and a large one cannot overshoot. See Yuan and Li, "Sharper
    Analysis for Minibatch Stochastic Proximal Point Methods", whose gamma is `1 / lr`.

    `step` takes a closure, as LBFGS's does, and calls it several times. Every call sees the same
    random draws and buffers. Only the first leaves its mark on buffers, `.grad`, torchmetrics
    and Lightning's logs. Accumulation, clipping and float16 loss scaling are refused.

    Args:
        params: Parameters, or groups of them.
        lr: Step size.
        weight_decay: L2 penalty.
        l1: L1 penalty, which gives exact zeros.
        max_iter: Most inner iterations in one step.
        tol: Inner error to stop at: a number, a sequence with one for each step (its last one
            repeats), or a function of the step t = 1, 2, ... None aims for 1e-10 of the error
            at the step's start (2e-16 in float64), or what the parameters' precision allows.
        averaging: What `solution()` gives: the mean of the iterates ("uniform"), their mean with
            weights 1, 2, ... ("linear"), or the last one (None).
        restart_after: Steps in the first of two phases. The second starts from the first one's
            solution, with a new average. See `TwoPhaseBatchSampler`.
        sync_ranks: In a distributed job, solve for the mean loss of all ranks. Turn it off where
            each rank trains a model of its own.
    """

    _algorithm = "ProximalPoint"

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float = 0,
        *,
        l1: float = 0,
        max_iter: int = 50,
        tol: float | Sequence[float] | Callable[[int], float] | None = None,
        averaging: Literal["uniform", "linear"] | None = None,
        restart_after: int | None = None,
        sync_ranks: bool = True,
    ) -> None:
        # A schedule stays out of the groups, where a function would not load with weights_only.
        self._tolerances: Callable[[int], float] | None = None
        if isinstance(tol, Sequence) and not isinstance(tol, str) and tol:
            tol = partial(_entry_for_step, [require_number("tol", entry, least=0) for entry in tol])
        if callable(tol):
            self._tolerances, tol = tol, None
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "l1": l1,
            "max_iter": max_iter,
            "tol": tol,
            "averaging": averaging,
            "restart_after": restart_after,
            "sync_ranks": sync_ranks,
        }
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tolerances": self._tolerances}

    @property
    def last_solve(self) -> InnerSolve | None:
        """The report on the latest step, or None before the first."""
        report = self.param_groups[0].get("last_solve")
        return None if report is None else InnerSolve(*report)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, with its own `lr`, `weight_decay`, `l1` and `averaging` if given."""
        for name in _SHARED_OPTIONS:
            if param_group.get(name, self.defaults[name]) != self.defaults[name]:
                raise ValueError(
                    f"{name} cannot be set for one group, since all groups are solved together. "
                    "Pass it to ProximalPoint itself."
                )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state. The averages of 16-bit parameters stay in float32."""
        super().load_state_dict(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                average = state_dict["state"].get(key, {}).get("average")
                if average is not None:
                    self.state[parameter]["average"] = _widened(average, parameter)

    @torch.no_grad()
    def step(self, closure: Closure | None = None, *, model: nn.Module | None = None) -> Any:
        """Solve one batch's inner problem, and return the loss at the point where it began.

        Args:
            closure: Computes the batch's loss, calls `backward()` and returns the loss.
            model: Holds the buffers that the closure updates. By default the modules are found
                among the objects that the closure refers to.
        """
        self._check_can_step()
        if closure is None:
            raise ValueError(
                "ProximalPoint evaluates the loss several times per step, and got no closure. "
                "Call optimizer.step(closure). Lightning's precision='16-mixed' and GradScaler "
                "withhold the closure: use 'bf16-mixed' or '32-true'."
            )
        shared = self.param_groups[0]
        group_of = {
            parameter: group
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.requires_grad and group["lr"] > 0
        }
        for parameter in group_of:
            check_real_and_whole(parameter, self)
        step = shared.get("step", 0) + 1
        if self._tolerances is not None:
            shared["tol"] = require_number("tol", self._tolerances(step), least=0)
        batch = BatchLoss(closure, list(group_of), model, distributed=spans_ranks(shared))
        if batch.first_loss is not None and batch.variables:
            self._take_step(batch, [group_of[variable] for variable in batch.variables])
            self._update_averages()
        else:
            shared["last_solve"] = (0, batch.calls, 0.0, 0.0)
        shared["step"] = step
        if step == shared["restart_after"]:
            self._restart()
        return batch.first_loss

    def _take_step(self, batch: BatchLoss, groups: list[Group]) -> None:
        shared = self.param_groups[0]
        with batch.exploring() as start:
            if not (math.isfinite(start.loss) and start.gradient.isfinite().all()):
                # There is no problem to solve. As with other optimizers, the loss shows it.
                shared["last_solve"] = (0, batch.calls, math.inf, 0.0)
                return
            solver = partial(self._solve, batch, groups, start)
            if spans_ranks(shared):
                x, report = solve_on_first_rank(solver, batch.evaluate, start.x)
            else:
                x, report = solver(batch.evaluate)
        batch.assign(x)
        iterations, error, tolerance = report
        shared["last_solve"] = (int(iterations), batch.calls, error, tolerance)

    def _solve(
        self, batch: BatchLoss, groups: list[Group], start: Evaluation, evaluate: Evaluate
    ) -> Outcome:
        def coefficient(name: str) -> Tensor:
            values = start.x.new_tensor([float(group[name]) for group in groups])
            if (values == values[0]).all():
                return values[0]
            sizes = [variable.numel() for variable in batch.variables]
            return values.repeat_interleave(torch.tensor(sizes, device=values.device))

        epsilon = max(torch.finfo(variable.dtype).eps for variable in batch.variables)
        loss_epsilon = epsilon
        if isinstance(batch.first_loss, Tensor):
            loss_epsilon = torch.finfo(batch.first_loss.dtype).eps
        weight_decay, l1 = coefficient("weight_decay"), coefficient("l1")
        problem = InnerProblem(
            evaluate,
            start,
            coefficient("lr"),
            weight_decay if weight_decay.any() else None,
            l1 if l1.any() else None,
            rounding=2 * loss_epsilon * abs(start.loss),
        )
        tolerance = self.param_groups[0]["tol"]
        if tolerance is None:
            tolerance = problem.default_tolerance(epsilon)
        point, iterations = solve(problem, tolerance, self.param_groups[0]["max_iter"])
        return point.x, [iterations, problem.error(point), tolerance]

    def _update_averages(self) -> None:
        for group in self.param_groups:
            if group["averaging"] is None:
                continue
            for parameter in group["params"]:
                if "average" in self.state.get(parameter, ()):
                    state = self.state[parameter]
                    state["count"] += 1
                    count = state["count"]
                    weight = 1 / count if group["averaging"] == "uniform" else 2 / (count + 1)
                    state["average"].lerp_(parameter.to(state["average"].dtype), weight)
                elif parameter.grad is not None:
                    self.state[parameter].update(average=_widened(parameter, parameter), count=1)

    def _restart(self) -> None:
        self.hold_solution()
        self.state.clear()

    def _output(self, parameter: Tensor, state: dict[str, Any]) -> Tensor | None:
        return state.get("average")

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        group["l1"] = require_number("l1", group["l1"], least=0)
        group["max_iter"] = require_count("max_iter", group["max_iter"], least=1)
        if group["tol"] is not None:
            group["tol"] = require_number("tol", group["tol"], least=0)
        if group["restart_after"] is not None:
            group["restart_after"] = require_count("restart_after", group["restart_after"], least=1)
        if group["averaging"] not in (None, "uniform", "linear"):
            raise ValueError(
                f"averaging must be 'uniform', 'linear' or None, got {group['averaging']!r}."
            )


def _entry_for_step(entries: list[float], step: int) -> float:
    return entries[min(step, len(entries)) - 1]


def _widened(value: Tensor, parameter: Tensor) -> Tensor:
    """A copy in float32 at least: a 16-bit running mean stops moving after some hundred steps."""
    return value.to(
        parameter.device, torch.promote_types(parameter.dtype, torch.float32), copy=True
    )
