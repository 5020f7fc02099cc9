"""What can come of a random graph."""

from dataclasses import dataclass
from enum import StrEnum


class Outcome(StrEnum):
    PASSED = "passed"
    WARNED = "warned"
    """Within the bound, and the compiler said that it misses the accuracy target."""
    REFUSED = "refused"
    """With a clear error, or by leaving a part to the CPU; then the result is within the bound too. So is a graph
    with no finite result to compare with."""
    STOPPED = "stopped"
    """`run` gave an error for a test sample, and the other results are right."""
    WRONG = "wrong"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""
    loose: bool = False
    """Whether the bound of some output says little."""
    crashed: bool = False
