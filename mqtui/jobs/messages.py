"""What passes between the app and a worker, one JSON object a line: a request, events, then one ending."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from mqtui.events import Event
from mqtui.fit.options import FitOptions
from mqtui.plan.plan import Plan
from mqtui.preset.files import parse_preset, preset_text
from mqtui.preset.model import Preset, expand


class Recipe(BaseModel, frozen=True):
    """A preset with its source pinned, which means the same after a restart or in another folder."""

    model: str
    revision: str | None
    toml: str
    label: str
    folder: Path

    @classmethod
    def of(cls, plan: Plan) -> Self:
        return cls(
            model=plan.checkpoint.name,
            revision=plan.checkpoint.source.revision,
            toml=preset_text(plan.preset),
            label=plan.preset.label,
            folder=expand(plan.preset.folder),
        )

    @property
    def preset(self) -> Preset:
        pinned = {"model": self.model, "revision": self.revision}
        return parse_preset(self.toml).model_copy(
            update=pinned | {"label": self.label, "folder": self.folder}
        )


class QuantizeRequest(BaseModel, frozen=True):
    kind: Literal["quantize"] = "quantize"
    recipe: Recipe
    output: Path
    device: str = "auto"
    force: bool = False
    smoke: bool = True
    drop_source: bool = False
    trust_remote_code: bool = False


class SmokeRequest(BaseModel, frozen=True):
    kind: Literal["smoke"] = "smoke"
    model: str
    revision: str | None = None
    prompt: str
    max_new_tokens: int
    device: str = "auto"
    trust_remote_code: bool = False


class MeasureRequest(BaseModel, frozen=True):
    kind: Literal["measure"] = "measure"
    recipe: Recipe
    options: FitOptions
    trust_remote_code: bool = False


class DevicesRequest(BaseModel, frozen=True):
    """Only torch knows the devices, and the app does not import it."""

    kind: Literal["devices"] = "devices"


class Finished(BaseModel, frozen=True):
    kind: Literal["finished"] = "finished"
    result: dict[str, Any]


class Failed(BaseModel, frozen=True):
    kind: Literal["failed"] = "failed"
    message: str


Request = QuantizeRequest | SmokeRequest | MeasureRequest | DevicesRequest
Ending = Finished | Failed

REQUESTS: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])
REPLIES: TypeAdapter[Event | Ending] = TypeAdapter(Annotated[Event | Ending, Field(discriminator="kind")])
