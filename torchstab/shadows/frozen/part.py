"""Finding the frozen part of a model while it trains, and sharing its work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from torchstab.shadows.frozen.cache import OutputCache
from torchstab.shadows.frozen.interception import Interceptor
from torchstab.shadows.frozen.recording import Call, CallRecorder
from torchstab.shadows.frozen.serving import Serving
from torchstab.shadows.original import Original
from torchstab.shadows.shadow import Shadow
from torchstab.swaps import LeaveOut

_FIRST_BATCHES = 3
"""A model with no frozen weight is watched this long, for parts that run under `no_grad`."""
_LONGEST_PAUSE = 256
_RECENT_TURNS = 8


class FrozenPart:
    """Lets folds take their rows of what the model's frozen modules computed.

    Nothing is declared, and nothing is carried over from one batch to the next on trust: each call
    is matched and tried anew. A module that no fold could share is passed over for a while, twice
    as long each time, and the modules inside it are tried in its place.

    For each batch call `expect_batch`. For each turn call `watch` before the model's part, and give
    the shadows theirs inside `sharing` and `serving`.

    Args:
        original: The user's run.
    """

    def __init__(self, original: Original) -> None:
        self._original = original
        self._interceptor = Interceptor()
        self._cache: OutputCache | None = None
        self._recording: CallRecorder | None = None
        self._calls: list[Call] = []
        self._batches = self._turns = 0
        self._needed: dict[str, set[int]] = {}
        self._last_shared: dict[str, int] = {}
        self._failures: Counter[str] = Counter()
        self._paused_until: dict[str, int] = {}

    def expect_batch(self) -> None:
        """The model is about to get a training batch."""
        self._batches += 1

    def watch(self, shadows: Sequence[Shadow]) -> None:
        """The model's turn begins, and `shadows` will follow."""
        self._interceptor.stop()
        self._recording, model = None, self._original.model
        is_wanted = self._batches and torch.is_grad_enabled() and any(map(_may_share, shadows))
        if not is_wanted or self._interceptor.has_met_compiled_code:
            return
        may_be_frozen = self._batches <= _FIRST_BATCHES or self._last_shared
        if may_be_frozen or not all(p.requires_grad for p in model.parameters()):
            surroundings = self._original.surroundings
            self._recording = CallRecorder(surroundings, self._is_paused, self._needed, self._turns)
            self._interceptor.start(model, self._recording)
        else:
            self._interceptor.close()

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """The model's turn is over. Hold what it computed while the shadows take theirs."""
        self._interceptor.stop()
        recording, self._recording = self._recording, None
        if recording is None or not recording.tried or self._interceptor.has_met_compiled_code:
            yield
            return
        self._turns += 1
        self._calls = recording.calls
        try:
            yield
        finally:
            self._learn(recording.tried)
            self._calls = []

    @contextmanager
    def serving(self, shadow: Shadow) -> Iterator[None]:
        """Inside, `shadow`'s frozen modules answer with its rows of the model's outputs."""
        if not (self._calls and _may_share(shadow)):
            yield
            return
        serving = Serving(self._calls, self._original.surroundings.streams, self._needed)
        self._interceptor.start(shadow.model, serving)
        try:
            yield
        finally:
            self._interceptor.stop()
            self._last_shared |= dict.fromkeys(serving.shared, self._turns)
            shadow.has_shared_frozen |= bool(serving.shared)

    @contextmanager
    def cached(self, copy: nn.Module) -> Iterator[None]:
        """Inside, a copy that is being scored reuses the frozen outputs of earlier checks."""
        paths = {p for p, turn in self._last_shared.items() if turn > self._turns - _RECENT_TURNS}
        if not paths:
            self._cache = None
            yield
            return
        self._cache = self._cache or OutputCache(self._original.surroundings.streams)
        interceptor = Interceptor()
        interceptor.start(copy, self._cache.handler(paths))
        try:
            yield
        finally:
            interceptor.close()

    def close(self) -> None:
        """Training is over."""
        self._interceptor.close()
        self._recording = self._cache = None
        self._last_shared.clear()

    def _is_paused(self, path: str) -> bool:
        return self._turns < self._paused_until.get(path, 0)

    def _learn(self, tried: set[str]) -> None:
        shared = {path for path in tried if self._last_shared.get(path) == self._turns}
        for path in shared:
            del self._failures[path]
        for path in tried - shared:
            pause = min(2 ** self._failures[path], _LONGEST_PAUSE)
            self._paused_until[path] = self._turns + pause
            self._failures[path] += 1


def _may_share(shadow: Shadow) -> bool:
    return shadow.may_stack and isinstance(shadow.swap, LeaveOut)
