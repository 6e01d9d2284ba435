"""Everything in a preset beside its groups."""

from typing import Any

from textual.app import ComposeResult
from textual.widgets import Static

from mqtui.containers.registry import container_of
from mqtui.errors import InputError
from mqtui.preset.files import build_preset
from mqtui.preset.model import Preset
from mqtui.runtimes.verdicts import RUNTIMES
from mqtui.tui import looks
from mqtui.tui.dialogs.base import Form
from mqtui.tui.state.group_form import split_selectors
from mqtui.tui.widgets.controls import Choice, Field, Ticks, row
from mqtui.verification.quality import KL_MEANING

_PROMPT_SEPARATOR = " | "
_HINTS = {
    "runtimes": "space ticks a runtime; a job is refused if a ticked one would not load the result",
    "kv_cache": "fp8 halves the attention cache when serving; its scales need calibration",
    "exclude": "selectors that no group may change, with commas between",
    "output": "the folder to write; relative paths start at the preset's folder",
    "data": "the text to calibrate on: builtin, a file or a folder, or a Hub data set",
    "samples": "how many passages calibration reads",
    "sequence_length": "tokens in each passage",
    "seed": "the same seed gives the same passages",
    "prompts": "what the smoke test asks after each job, with | between prompts",
    "max_new_tokens": "the length of each answer",
    "max_kl": f"a job fails above this limit. {KL_MEANING}",
}


class SettingsEditor(Form[Preset]):
    AUTO_FOCUS = "#runtimes"

    def __init__(self, preset: Preset) -> None:
        super().__init__()
        self._preset = preset

    def compose(self) -> ComposeResult:
        preset, calibration, smoke = self._preset, self._preset.calibration, self._preset.smoke
        limit = f"{smoke.default_max_kl:g}; a job whose result is worse fails"
        data = None if calibration.data == "self" else calibration.data
        with self.form("Settings", "apply"):
            readers = [
                own.name
                for own in RUNTIMES
                if own.container == preset.container or own.name in preset.runtimes
            ]
            yield row("Runtimes", Ticks(readers, preset.runtimes, id="runtimes"))
            if preset.kv_cache or not container_of(preset.container).cache_advice:
                caches = {None: "unquantized", "fp8": "fp8"}
                yield row("KV cache", Choice(caches, preset.kv_cache, id="kv_cache"))
            yield row("Exclude", Field(", ".join(preset.exclude), "nothing", id="exclude"))
            yield row("Output", Field(preset.output, "NAME-PRESET in the current folder", id="output"))
            yield Static("Calibration", classes="heading")
            yield row("Data", Field(data, "text that the model writes itself", id="data"))
            yield row("Samples", Field(calibration.samples, "automatic", id="samples"))
            yield row("Length", Field(calibration.sequence_length, "automatic", id="sequence_length"))
            yield row("Seed", Field(calibration.seed, id="seed"))
            yield Static("Smoke test", classes="heading")
            yield row("Prompts", Field(_PROMPT_SEPARATOR.join(smoke.prompts), id="prompts"))
            yield row("New tokens", Field(smoke.max_new_tokens, id="max_new_tokens"))
            yield row("Max KL", Field(smoke.max_kl, limit, id="max_kl"))
            yield Static(id="hint")

    def on_descendant_focus(self) -> None:
        key = self.focused.id if self.focused and self.focused.id else "runtimes"
        self.show("hint", looks.plain(_HINTS[key]))

    def action_accept(self) -> None:
        try:
            edited = build_preset(self._table())
        except InputError as error:
            self.show("hint", looks.marked("error", str(error).replace("preset: ", "")))
            return
        keys = ("runtimes", "kv_cache", "exclude", "output", "calibration", "smoke")
        self.answer(self._preset.model_copy(update={key: getattr(edited, key) for key in keys}))

    def _table(self) -> dict[str, Any]:
        preset = self._preset
        # Lists that were left alone are not split again: their entries may hold the separator.
        exclude, prompts = self.field("exclude").text, self.field("prompts").text
        calibration: dict[str, Any] = {"data": self.field("data").text or None}
        calibration |= {key: self.field(key).number for key in ("samples", "sequence_length", "seed")}
        smoke: dict[str, Any] = {key: self.field(key).number for key in ("max_new_tokens", "max_kl")}
        smoke |= {"prompts": preset.smoke.prompts, "default_max_kl": preset.smoke.default_max_kl}
        if prompts != _PROMPT_SEPARATOR.join(preset.smoke.prompts):
            smoke["prompts"] = [prompt.strip() for prompt in prompts.split("|") if prompt.strip()] or None
        return {
            "runtimes": self.query_one(Ticks).ticked,
            "kv_cache": self.choices().get("kv_cache"),
            "exclude": preset.exclude if exclude == ", ".join(preset.exclude) else split_selectors(exclude),
            "output": self.field("output").text or None,
            "calibration": {key: value for key, value in calibration.items() if value is not None},
            "smoke": {key: value for key, value in smoke.items() if value is not None},
        }
