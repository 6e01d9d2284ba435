"""What every stage of one run shares, whichever kind of job it is."""

from dataclasses import dataclass

from mqtui.engine.hardware.devices import Hardware
from mqtui.engine.hardware.ranks import ALONE, Ranks
from mqtui.events import Emit, discard


@dataclass(frozen=True)
class RunContext:
    hardware: Hardware
    emit: Emit = discard
    ranks: Ranks = ALONE
    trust_remote_code: bool = False
