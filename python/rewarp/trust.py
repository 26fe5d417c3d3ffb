"""How far a state is known to be that of the recorded run."""

from dataclasses import dataclass
from typing import Literal

from .errors import TrustWarning, warn


@dataclass(frozen=True)
class Trust:
    standing: Literal["recorded", "verified", "replayed", "diverged"]
    detail: str | None
    """Why it is only `replayed`, or how it has `diverged`."""

    @property
    def is_exact(self) -> bool:
        """Whether it is promised to be the past, bit for bit."""
        return self.standing in ("recorded", "verified")

    def __str__(self) -> str:
        return f"{self.standing} ({self.detail})" if self.detail else self.standing


def warn_unless_exact(trust: Trust, subject: str) -> None:
    if not trust.is_exact:
        warn(TrustWarning(f"{subject} may not be the recorded run's: it is {trust}"))
