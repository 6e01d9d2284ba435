"""A preset with its source pinned, which means the same after a restart or in another folder."""

from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from mqtui.checkpoint.checkpoint import Checkpoint, open_checkpoint
from mqtui.plan.plan import Plan, resolve
from mqtui.preset.files import parse_preset, preset_text
from mqtui.preset.model import Preset, expand


class Recipe(BaseModel, frozen=True):
    """It keeps the checkpoint and the plan that it was made from, so one process reads and plans once."""

    model: str
    revision: str | None
    toml: str
    label: str
    folder: Path

    @classmethod
    def pinning(cls, checkpoint: Checkpoint, preset: Preset) -> Self:
        checkpoint = checkpoint.adapted(preset.adapter, preset.folder)
        recipe = cls(
            model=checkpoint.address,
            revision=checkpoint.source.revision,
            toml=preset_text(preset.model_copy(update=dict.fromkeys(("model", "revision", "adapter")))),
            label=preset.label,
            folder=expand(preset.folder),
        )
        vars(recipe)["checkpoint"] = checkpoint
        return recipe

    @classmethod
    def of(cls, plan: Plan) -> Self:
        recipe = cls.pinning(plan.checkpoint, plan.pinned)
        if recipe.checkpoint is plan.checkpoint:  # else its adapter was merged only now
            vars(recipe)["plan"] = plan
        return recipe

    @property
    def preset(self) -> Preset:
        pinned = {"model": self.model, "revision": self.revision, "label": self.label, "folder": self.folder}
        return parse_preset(self.toml).model_copy(update=pinned)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.model, self.revision)

    @cached_property
    def plan(self) -> Plan:
        return resolve(self.checkpoint, self.preset)
