"""What a study tries on a few examples before training, to refuse a run or to warn of it."""

from collections.abc import Callable

from torchstab.answers.predictions import Predictions
from torchstab.answers.skill import Skill
from torchstab.data.samples import Sample
from torchstab.errors import UnsupportedSetupError, describe
from torchstab.measures.metrics import predictions_in
from torchstab.measures.table import Detail
from torchstab.studies.run import Run

_EXAMPLES = 256
_LEAST_SKILL = 0.2
# A new head can point the right way by chance, but its logits then hardly vary.
_LEAST_SPREAD = 0.5


def require_scorable(name: str, run: Run, needs_loss: bool = True) -> None:
    """Raise unless the study `name` can take the loss of the examples that it will score."""
    if needs_loss and run.meter.problem is not None:
        cause = run.meter.explain(run.loss_advice)
        raise UnsupportedSetupError(f"{name} needs a loss, and cannot take it: {cause}")
    if run.data.scored is not run.data.examples:
        require_losses("eval_dataset", _sample(run), run)


def require_losses(name: str, sample: Sample, run: Run) -> None:
    """Raise unless the loss that works on training examples works on `sample`'s too."""
    if run.meter.problem is None:
        try:
            run.meter.tables(run.model, Sample(run.data, sample.dataset, sample.keys[:2]))
        except Exception as error:
            raise ValueError(
                f"The loss of {name}= cannot be taken ({describe(error)}). Its examples must have "
                f"the form of the training examples."
            ) from error


def require_metric(
    run: Run, compute: Callable[[Predictions], object], result: str, examples: int = _EXAMPLES
) -> None:
    """Raise unless `compute` can apply the user's metric. `result` says what that must give."""
    try:
        (table,) = run.meter.tables(run.model, _sample(run, examples), detail=Detail.OUTPUTS)
        if (predictions := predictions_in(table)) is None:
            raise ValueError("the model's outputs and targets were not found")
        compute(predictions)
    except Exception as error:
        raise ValueError(
            f"metric= cannot be computed ({describe(error)}). It must give {result} from the "
            f"model's outputs and the examples' targets."
        ) from error


def head_start(run: Run) -> list[str]:
    """A caveat if the untrained run already fits its examples. It may be mere pretraining."""
    sample = _sample(run)
    (table,) = run.meter.tables(run.model, sample, detail=Detail.CLASSES)
    found = predictions_in(table)
    if found is None or len(sample) < 2 or not found.outputs.isfinite().all():
        return []
    if found.task.is_classifier and found.outputs.std(0).mean() < _LEAST_SPREAD:
        return []
    if not (skill := Skill.of(found)).heldout.low > _LEAST_SKILL:
        return []
    return [
        f"Before its first step, the model already had {skill.heldout.value:.0%} less "
        f"{skill.measure} on these examples than a constant guess. If its weights were trained on "
        f"any of them, the estimates are too good."
    ]


def _sample(run: Run, examples: int = _EXAMPLES) -> Sample:
    return Sample(run.data, run.data.scored, run.data.spread(examples))
