"""What a pane or a screen asks of the app, which knows what is open and what would be lost."""

from dataclasses import dataclass
from pathlib import Path

from textual.message import Message

from mqtui.jobs.history import Job
from mqtui.preset.model import Preset


@dataclass
class Open(Message):
    """A checkpoint or a preset file by its name, or a preset that has no file."""

    target: str | Preset
    then_run: bool = False


@dataclass
class Publish(Message):
    folder: Path


@dataclass
class Chat(Message):
    model: str
    revision: str | None = None


@dataclass
class Compare(Message):
    """New candidates, or the job that has compared some."""

    subject: list[str] | Job


@dataclass
class ShowJob(Message):
    job: Job
