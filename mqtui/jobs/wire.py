"""Requests and replies as JSON. A worker reads one request, and writes events and then one result."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from mqtui.errors import InputError, JobError, MqtuiError, Problem
from mqtui.events import Event
from mqtui.jobs.chat import ChatRequest
from mqtui.jobs.compare import CompareRequest
from mqtui.jobs.devices import DevicesRequest
from mqtui.jobs.doctor import DoctorRequest
from mqtui.jobs.measure import MeasureRequest, RerankRequest
from mqtui.jobs.publish import PublishRequest
from mqtui.jobs.quantize import QuantizeRequest
from mqtui.jobs.smoke import SmokeRequest

AnyRequest = Annotated[
    QuantizeRequest
    | SmokeRequest
    | CompareRequest
    | ChatRequest
    | MeasureRequest
    | RerankRequest
    | DoctorRequest
    | DevicesRequest
    | PublishRequest,
    Field(discriminator="kind"),
]
"""A kind that is listed here can be queued, followed, cancelled and kept in the history."""


class Finished(BaseModel, frozen=True):
    kind: Literal["finished"] = "finished"
    result: dict[str, Any]


class Failed(BaseModel, frozen=True):
    kind: Literal["failed"] = "failed"
    problems: tuple[Problem, ...]
    result: dict[str, Any]
    is_bad_input: bool

    @classmethod
    def of(cls, error: MqtuiError) -> Self:
        return cls(problems=error.problems, result=error.result, is_bad_input=isinstance(error, InputError))

    def error(self) -> MqtuiError:
        return (InputError if self.is_bad_input else JobError).of(self.problems, self.result)


Reply = Event | Finished | Failed

REQUESTS: TypeAdapter[AnyRequest] = TypeAdapter(AnyRequest)
REPLIES: TypeAdapter[Reply] = TypeAdapter(Annotated[Reply, Field(discriminator="kind")])
