"""What turns a chat into a model's inputs: its template, its tokenizer and, for images, its processor."""

from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.files import CONFIG, read_json
from mqtui.checkpoint.side_files import SideFiles
from mqtui.data.chats import Chat, Turn, parts_of, turn_text
from mqtui.data.documents import Document, require_unicode
from mqtui.data.images import require_taken
from mqtui.data.records import bad_record
from mqtui.engine.model.architecture import FLOAT_DTYPES
from mqtui.engine.model.template import marked, render_chat
from mqtui.errors import InputError
from mqtui.text import error_text

_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


def transcript(turns: list[Turn], image: str = "") -> str:
    """A chat as it is given to a model without a chat template."""
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn_text(turn, image)}" for turn in turns)


class Processor:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, trust_remote_code: bool = False
    ) -> None:
        self.checkpoint, self.tokenizer, self._trusted = checkpoint, tokenizer, trust_remote_code
        self._template = None
        if not tokenizer.chat_template and (origin := SideFiles(checkpoint).needed.get("chat_template.json")):
            self._template = read_json(*origin).get("chat_template")
        self.has_template = bool(tokenizer.chat_template or self._template)

    def check(self, document: Document, in_full: bool = True) -> bool:
        """Raises unless the model would get all of it. In full, that renders a chat and decodes images."""
        require_taken(document.images, self.checkpoint, in_full)
        if in_full and isinstance(chat := document.content, Chat) and self.has_template:
            text = self.text(chat)
            for dropped in self._dropped(chat, text):
                remedy = "Use the roles and the tool calls that the template knows, or remove the record."
                fault = f"has {dropped}, which the model's chat template would leave out"
                raise bad_record(chat.where, fault, remedy, "chat-turn-dropped")
        return True

    def _dropped(self, chat: Chat, text: str) -> Iterator[str]:
        probe, marks = marked(chat)
        shown = self.text(probe)
        yield from (what for mark, what in marks.items() if mark not in shown)
        for at, turn in enumerate(chat.turns):
            if len(words := [part for part in parts_of(turn) if "text" in part]) < len(parts_of(turn)):
                without = chat.with_turn(at, turn | {"content": words or ""})
                if len(self.text(without)) >= len(text):
                    yield f"an image in turn {at + 1}"

    def text(self, chat: Chat, to_answer: bool = False) -> str:
        """Each image is still one placeholder."""
        template, image = self._template, ""
        if chat.images:
            own, image = self._processor.chat_template, str(getattr(self._processor, "image_token", ""))
            template = own if isinstance(own, str) and "tools" not in chat.variables else template
        if template or self.has_template:
            text = render_chat(self.tokenizer, chat, template, image, add_generation_prompt=to_answer)
        else:
            text = transcript(chat.turns, image) + "\n\nAssistant:" * to_answer
        require_unicode(chat.where, text)
        return text

    def tokens(self, chat: Chat) -> list[int]:
        return (
            list(self.inputs(chat)["input_ids"][0].tolist())
            if chat.images
            else self._encoded(self.text(chat))
        )

    def _encoded(self, text: str) -> list[int]:
        return list(
            self.tokenizer(text, add_special_tokens=not self.has_template, verbose=False)["input_ids"]
        )

    def inputs(self, chat: Chat, to_answer: bool = False) -> dict[str, Tensor]:
        """A batch of one row, for a chat with images. Those that mqtui draws are not cut into tiles."""
        processor, text = self._processor, self.text(chat, to_answer)
        images = [image.open() for image in chat.images]
        is_drawn = all(image.is_drawn for image in chat.images)
        options = {
            key: False for key in _TILING if is_drawn and getattr(processor.image_processor, key, None)
        }
        try:
            found = processor(
                text=[text],
                images=[images],
                add_special_tokens=not self.has_template,
                return_tensors="pt",
                **options,
            )
        except Exception as error:  # each family's processor fails in its own ways
            fault = f"is refused by the model's processor ({error_text(error)})"
            raise bad_record(chat.where, fault, code="image-refused") from None
        dtypes = {
            "pixel_attention_mask": torch.bool,
            "pixel_values": FLOAT_DTYPES[self.checkpoint.float_dtype],
        }
        return {
            key: value.to(dtypes.get(key, value.dtype))
            for key, value in found.items()
            if isinstance(value, Tensor) and key != "attention_mask"
        }

    def image_span(self, chat: Chat, tokens: list[int]) -> tuple[int, int]:
        """How many of a chat's tokens its images add, and where the last of them ends."""
        plain = self._encoded(self.text(chat))
        pairs = zip(reversed(plain), reversed(tokens), strict=False)
        after = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return len(tokens) - len(plain), min(len(tokens), len(tokens) - after + 2)

    @cached_property
    def _processor(self) -> Any:
        """From the files that an output gets, some of which may be an adapter's.

        Video processors need torchvision, and are never used, so a blank one stands in.
        """
        from unittest.mock import patch

        from transformers import AutoProcessor, ProcessorMixin

        paths = SideFiles(self.checkpoint).fetch()[0] | {CONFIG: self.checkpoint.source.fetch(CONFIG)}
        try:
            with (
                TemporaryDirectory() as folder,
                patch.object(ProcessorMixin, "check_argument_for_proper_class"),
            ):
                for name, path in paths.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).symlink_to(path.absolute())
                processor = AutoProcessor.from_pretrained(
                    folder,
                    tokenizer=self.tokenizer,
                    video_processor={},
                    trust_remote_code=self._trusted,
                )
            processor.image_processor  # noqa: B018  (without one, transformers gives the tokenizer alone)
        except Exception as error:
            remedy = "Put the model's preprocessor_config.json beside its weights."
            if isinstance(error, ImportError):
                remedy = "Install mqtui with its extra: pip install '.[vision]' in a clone."
            cause = f"{self.checkpoint.name} has no image processor that loads ({error_text(error)})."
            raise InputError(cause, remedy, code="no-processor", where=self.checkpoint.name) from error
        return processor


def first_tokens(inputs: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    """A row cut short, with all else that has a value for each token."""
    shape = inputs["input_ids"].shape
    return {
        key: value[:, :count] if value.shape[:2] == shape and not key.startswith("pixel") else value
        for key, value in inputs.items()
    }
