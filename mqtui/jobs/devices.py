"""Only torch knows the devices, and the app does not import it. The question is too slight to queue."""

from typing import Literal

from pydantic import RootModel

from mqtui.events import Emit
from mqtui.jobs.request import Request

Devices = RootModel[dict[str, str]]
"""The description of each value that `device` can take."""


class DevicesRequest(Request[Devices], frozen=True):
    kind: Literal["devices"] = "devices"

    @property
    def title(self) -> str:
        return "Devices"

    def summary(self, result: Devices) -> str:
        return ", ".join(result.root)

    def _perform(self, emit: Emit) -> Devices:
        from mqtui.engine.hardware.devices import describe_devices

        return Devices(describe_devices())
