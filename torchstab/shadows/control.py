"""Controls: short-lived copies that repeat the model's work on its own data, and must equal it.

A shadow differs from the model by design, so it cannot show that it still follows the model. A
control is copied and run in the very same way, and whatever it misses, the shadows have missed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torchstab.errors import UnsupportedSetupError
from torchstab.isolation.copying import Forker
from torchstab.isolation.equality import are_equal
from torchstab.isolation.fingerprint import Fingerprint, changes, fingerprint
from torchstab.shadows.agreement import Agreement, kernels_may_vary
from torchstab.shadows.original import Original
from torchstab.shadows.shadow import Shadow

TRIAL_STEPS = 3
"""Controls follow everything until this many steps have changed the weights."""
_STEPS_AFTER_A_SUSPICION = 2


class Control(Shadow):
    """A shadow with no swap and no readings."""

    def __init__(self, original: Original) -> None:
        super().__init__(None)
        self.follow(original)

    def __str__(self) -> str:
        return "A copy that checks the shadows"

    @property
    def is_readable(self) -> bool:
        """Never: no study reads a control."""
        return False

    def end(self) -> None:
        """Drop the copy. Unlike a shadow, it keeps no model and can be woken again."""
        self.sleep()

    def fail(self, cause: str) -> None:
        """Drop the copy without a warning: the user's shadows report their own failures."""
        self.sleep()


class Controls:
    """Forks a control before a phase of training, and compares it with the model afterwards.

    An attribute that changes for the model alone, such as a timer or a best score, is no fault
    yet, since training may never read it. It becomes a *suspect*: later controls get the value
    that the shadows have, and so part from the model if it matters.

    Attributes:
        can_fork: Whether the run can still be copied. If not, one control stays for good.
        is_noisy: Whether two runs on the same data have been seen to part by rounding.
        suspects: The names of those attributes, each with a sentence on what changed it.
    """

    def __init__(self, original: Original) -> None:
        self.can_fork = True
        self.suspects: dict[str, str] = {}
        self._original = original
        self._copies = [Control(original), Control(original)]
        self._agreement = Agreement(may_vary=False)
        self.is_noisy = False
        self._steps_to_follow = TRIAL_STEPS
        self._trial_weights: Fingerprint | None = None

    @property
    def awake(self) -> list[Control]:
        """The controls that have to be trained."""
        return [control for control in self._copies if control.is_awake]

    def start(self) -> None:
        """Training starts, with the model on its device."""
        original = self._original
        # With more than two processes, DDP's order of summation depends on a model's past.
        may_vary = original.processes.count > 2 or kernels_may_vary([*original.model.parameters()])
        self._agreement, self._trial_weights = Agreement(may_vary), fingerprint(original.model)

    def begin(self, is_wanted: bool, shadows: Sequence[Shadow]) -> None:
        """A phase begins. Fork a control for it, if that `is_wanted` or there is a doubt."""
        is_wanted = bool(shadows) and (is_wanted or self._steps_to_follow > 0)
        if not is_wanted:
            self.end()
        if self.awake or not (is_wanted and self.can_fork):
            return
        is_unknown = self._trial_weights is not None and self._agreement.may_vary
        for control in self._copies[: 2 if self.is_noisy or is_unknown else 1]:
            if self._fork(control) and self.suspects:
                forker = Forker(self._original.surroundings.shared)
                source = shadows[0].replica.state
                control.replica.state.take_attributes(self.suspects, source, forker)

    def compare(self) -> str | None:
        """Say how the control differs from the model, if it does. All processes must call it."""
        model, cause = self._original.state, None
        if states := [control.replica.state for control in self.awake]:
            if part := self._agreement.fault(model, *states):
                cause = self._explain(part)
            differing = model.differing_attributes(states[0])
            if self.is_noisy and len(states) > 1:
                differing -= states[0].differing_attributes(states[1]) - self.suspects.keys()
            verdicts = self._original.processes.gather((cause, self._agreement.noise, differing))
            cause = next(filter(None, (verdict[0] for verdict in verdicts)), None)
            self.is_noisy = any(verdict[1] > 0 for verdict in verdicts)
            differing = differing.union(*(verdict[2] for verdict in verdicts))
            self.suspects = {name: why for name, why in self.suspects.items() if name in differing}
            self.suspect(dict.fromkeys(sorted(differing), ""))
        return cause

    def suspect(self, causes: Mapping[str, str]) -> None:
        """These attributes have changed for the model alone. Each has its cause, if it is known."""
        if new := {name: why for name, why in causes.items() if name not in self.suspects}:
            self.suspects |= new
            self._steps_to_follow = max(self._steps_to_follow, _STEPS_AFTER_A_SUSPICION)

    def end(self) -> None:
        """A phase is over. Drop the controls, unless they can serve for the next one."""
        if self.is_noisy or (self.can_fork and not self._steps_to_follow):
            self._drop()

    def count_step(self) -> None:
        """The model has taken a step. One that a gradient scaler skips proves nothing."""
        if self._trial_weights is not None:
            model = self._original.model
            before, self._trial_weights = self._trial_weights, fingerprint(model)
            changed = changes(before, self._trial_weights)
            if dict(model.named_parameters()).keys().isdisjoint(changed):
                return
            if self._steps_to_follow == 1:
                self._trial_weights = None
                self.try_fork()
        self._steps_to_follow = max(self._steps_to_follow - 1, 0)

    def try_fork(self) -> bool:
        """Whether a copy can be made of the run as it is now."""
        self._fork(trial := Control(self._original))
        trial.end()
        return self.can_fork

    def close(self) -> None:
        """Training is over, or the shadows have ended."""
        self._steps_to_follow, self.can_fork = 0, False
        self._drop()

    def _drop(self) -> None:
        for control in self._copies:
            control.end()

    def _fork(self, control: Control) -> bool:
        try:
            control.wake()
        except UnsupportedSetupError:  # A hook has started an iterator, for example.
            self.can_fork = False
            return False
        if self._original.processes.count > 1:  # DDP's wrapper hands out the first one's buffers.
            models = self._original.state.weights()
            for name, own in control.replica.state.weights().items():
                if not (own.requires_grad or are_equal(own, models[name])):
                    own.copy_(models[name])
        return True

    def _explain(self, part: str) -> str:
        difference = f"A copy that has seen the same data differs from the model in {part!r}."
        if causes := " ".join(dict.fromkeys(filter(None, self.suspects.values()))):
            return f"{difference} {causes}"
        names = f" It also differs in {', '.join(self.suspects)}." if self.suspects else ""
        return (
            f"{difference}{names} Training depends on something that a copy does not get, such "
            f"as code that runs only on the first process, or the clock. Make that change in "
            f"every process, from state that is on the model."
        )
