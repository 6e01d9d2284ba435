"""Only torch knows the devices, and the app does not import it. The question is too slight to queue."""

from typing import Literal

from mqtui.events import Emit
from mqtui.jobs.request import Request, Result


class DevicesRequest(Request, frozen=True):
    kind: Literal["devices"] = "devices"

    @property
    def title(self) -> str:
        return "Devices"

    def summary(self, result: Result) -> str:
        return ", ".join(result)

    def _perform(self, emit: Emit) -> Result:
        from mqtui.engine.hardware.devices import describe_devices

        return describe_devices()
