"""The papers' question, put to a network: is the faster optimizer the less stable?"""

import numpy as np
from numpy.typing import NDArray
from torch import nn

from torchstab import Audit, compare, tags
from torchstab.recipes.reproduce.fashion import Training, images
from torchstab.recipes.reproduce.report import PaperReport, panels, series

# One step size, as in the papers, so that momentum is faster. Large steps are the proximal
# method's purpose.
RATES = {"SGD": 0.04, "NAG": 0.04, "HeavyBall": 0.04, "SGLD": 0.04, "ProximalPoint": 0.4}
BATCH = 200
MAX_STEPS = 1500
LOOK_EVERY = 2
"""Steps between looks at the training loss."""
GAP_LOW, GAP_HIGH = tags.interval(tags.AUDIT_GAP)


def run(report: PaperReport, seed: int, quick: bool) -> None:
    """Train with each optimizer until the training loss is the same."""
    examples, folds, goal = (BATCH, 2, 1.0) if quick else (1000, 5, 0.15)
    epochs = MAX_STEPS * BATCH // examples
    training = Training(_network, images("train", examples), BATCH, epochs, seed, LOOK_EVERY, goal)
    audits = {name: Audit(folds, every_n_steps=10, seed=seed) for name in RATES}
    for name in report.track(list(RATES), "Training"):
        training.run(name, RATES[name], audits[name])
        for tag, points in audits[name].history.items():
            report.curve(name, tag, *zip(*points, strict=True))
    _judge(report, audits)
    title = f"An MLP on {examples:,} Fashion-MNIST images, {folds} folds, 95% intervals"
    _plot(report, title, audits)


def _network() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 48), nn.ReLU(), nn.Linear(48, 10))


def _steps(audit: Audit) -> NDArray[np.float64]:
    return np.array([step + 1.0 for step, _ in audit.history[tags.AUDIT_GAP]])


def _curve(audit: Audit, tag: str) -> NDArray[np.float64]:
    return np.array(audit.history[tag])[:, 1]


def _judge(report: PaperReport, audits: dict[str, Audit]) -> None:
    early = min(_steps(audit)[-1] for audit in audits.values())

    def at_early(name: str, tag: str) -> float:
        return float(np.interp(early, _steps(audits[name]), _curve(audits[name], tag)))

    for name in audits:
        loss, gap = at_early(name, tags.AUDIT_TRAIN_LOSS), at_early(name, tags.AUDIT_GAP)
        band = f"{at_early(name, GAP_LOW):.2f} to {at_early(name, GAP_HIGH):.2f}"
        is_faster = loss < 0.9 * at_early("SGD", tags.AUDIT_TRAIN_LOSS)
        report.claim(
            f"{name} at step {early:.0f}: training loss, gap",
            "faster than SGD, so a larger gap" if is_faster else "",
            f"{loss:.2f}, {gap:.2f} ({band})",
            at_early(name, GAP_LOW) > at_early("SGD", GAP_HIGH) if is_faster else None,
        )
    compared = compare(audits, by="gap")
    for name, audit in audits.items():
        row = compared.loc[name]
        report.claim(
            f"{name} at training loss {_curve(audit, tags.AUDIT_TRAIN_LOSS)[-1]:.2f}: steps, gap, "
            f"above the least",
            "",
            f"{_steps(audit)[-1]:.0f}, {row['value']:.2f}, "
            f"{row['difference']:.2f} ({row['low']:.2f} to {row['high']:.2f})",
        )


def _plot(report: PaperReport, title: str, audits: dict[str, Audit]) -> None:
    figure, (speed, by_steps, by_loss) = panels(1, 3, title, 4.0)
    for number, (name, audit) in enumerate(audits.items()):
        style, steps, loss = series(number), _steps(audit), _curve(audit, tags.AUDIT_TRAIN_LOSS)
        gap, low, high = (_curve(audit, tag) for tag in (tags.AUDIT_GAP, GAP_LOW, GAP_HIGH))
        speed.plot(steps, loss, label=name, **style)
        for panel, along in ((by_steps, steps), (by_loss, loss)):
            panel.plot(along, gap, **style)
            panel.fill_between(along, low, high, color=style["color"], alpha=0.12, linewidth=0)
    speed.set(title="Speed", xlabel="step", ylabel="training loss", xscale="log")
    by_steps.set(title="Gap at equal steps", xlabel="step", ylabel="gap", xscale="log")
    by_loss.set(title="Gap at equal training loss", xlabel="training loss", ylabel="gap")
    by_loss.set_xscale("log")
    by_loss.set_xticks(ticks := [1, 0.5, 0.25, 0.15], map(str, ticks))
    by_loss.minorticks_off()
    by_loss.invert_xaxis()
    report.figure("gap", figure, speed, len(audits))
