"""The warning for an optimizer's first skipped step that is not attributable to a loss scaler."""

import warnings


class SkippedStepWarning(RuntimeWarning):
    """A step was skipped because a gradient was not finite. Each optimizer issues it at most once."""


class SkipMonitor:
    """Tracks the skipped steps of one optimizer, and issues its warning."""

    def __init__(self) -> None:
        self.has_warned = False
        self._skipped_multiplier: float | None = None
        """The `grad_multiplier` of the last skip, until a step has a larger one."""

    def warn_once(self, reason: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            message = f"{reason}. Later skips give no warning: see skip_reason and report().steps_skipped"
            warnings.warn(message, SkippedStepWarning, stacklevel=2)

    def record_step(self, skip_reason: str | None, grad_multiplier: float) -> None:
        """A `grad_multiplier` other than 1 may be a loss scaler's, which increases it after an overflow.

        Such a skip causes a warning only if the multiplier has not increased since the previous one.
        """
        if self._skipped_multiplier is not None and grad_multiplier > self._skipped_multiplier:
            self._skipped_multiplier = None
        if skip_reason is not None:
            if grad_multiplier == 1 or self._skipped_multiplier is not None:
                self.warn_once(skip_reason)
            self._skipped_multiplier = grad_multiplier
