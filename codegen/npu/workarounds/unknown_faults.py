"""The ways round a driver fault that has no rule yet. `compile` tries them on the layer at which the driver fails."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum


class Way(Enum):
    """From the cheapest to the dearest. Each value completes "so it ..."."""

    COPIES = "reads and writes copies, which the driver cannot merge with its neighbours"
    CUT = "starts a new NPU region"
    FP32 = "is computed in fp32"
    CPU = "runs on the CPU"


WAYS_WITHIN_A_REGION = (Way.COPIES, Way.FP32)


@dataclass(frozen=True)
class Avoidance:
    way: Way
    failure: str
    """What happened at this layer, as in "the driver crashed (SIGSEGV)"."""


Avoided = Mapping[str, Avoidance]
"""By the name of the source model's layer."""


def way_for(avoided: Avoided | None, layer: str) -> Way | None:
    return avoided[layer].way if avoided and layer in avoided else None
