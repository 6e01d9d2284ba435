"""The images that records name or hold. None is ever fetched from the network."""

import base64
import io
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.checkpoint.tasks import has_tower
from mqtui.data.records import bad_record
from mqtui.preset.model import expand
from mqtui.text import error_text, excerpt

if TYPE_CHECKING:
    import PIL.Image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow runs Ghostscript on others
_BARE_BASE64 = re.compile(r"iVBORw0KGgo|/9j/[\w+/]{40}|UklGR[\w+/]{40}|R0lGOD[dl]h")
_KEYS = ("bytes", "url", "path", "base64", "image", "image_url", "value")


class Image(NamedTuple):
    where: str
    """Its record."""
    source: Path | bytes
    is_drawn: bool = False
    """Whether mqtui made it."""

    def require_present(self) -> None:
        if isinstance(self.source, Path) and not os.path.isfile(self.source):  # noqa: PTH113  (overlong names)
            remedy = "The paths of images start at the folder of the data file."
            raise bad_record(
                self.where, f"names the image {self.source}, which is missing", remedy, "image-missing"
            )

    def open(self) -> "PIL.Image.Image":
        """As vLLM reads it: upright, in RGB, and on white where it is transparent."""
        import PIL.Image
        import PIL.ImageOps

        self.require_present()
        file = self.source if isinstance(self.source, Path) else io.BytesIO(self.source)
        try:
            with warnings.catch_warnings(action="ignore"), PIL.Image.open(file, formats=_FORMATS) as stored:
                image = PIL.ImageOps.exif_transpose(stored).convert("RGBA")
        except Exception as error:  # each of Pillow's decoders fails in its own ways
            what = f"the image {file}, which" if isinstance(file, Path) else "an image that"
            is_unknown = isinstance(error, PIL.UnidentifiedImageError)
            fault = "is of no known format" if is_unknown else f"cannot be read ({error_text(error)})"
            remedy = "Save it again as PNG or JPEG, or remove the record."
            raise bad_record(self.where, f"has {what} {fault}", remedy, "image-damaged") from None
        return PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image).convert("RGB")


def require_taken(images: Sequence[Image], checkpoint: Checkpoint, decode: bool) -> None:
    """The images exist, and the model takes them."""
    if images and not has_tower(checkpoint):
        remedy = "Remove the images from the data, or use a model with a vision tower."
        fault = f"has an image, but {checkpoint.name} takes none"
        raise bad_record(images[0].where, fault, remedy, "image-not-taken")
    for image in images:
        image.open() if decode else image.require_present()


def image_source(value: Any) -> Any:
    """The bytes, URL or path within a content part, or within a mapping such as `datasets` stores."""
    while isinstance(value, dict):
        value = next((value[key] for key in _KEYS if value.get(key)), None)
    return value


def parse_image(where: str, value: Any, folder: Path | None) -> Image:
    source = image_source(value)
    if isinstance(source, bytes):
        return Image(where, source)
    if not isinstance(source, str) or not (source := source.strip()):
        raise bad_record(where, "has an image that is neither a path, a data URL nor bytes")
    if source.startswith("data:") or _BARE_BASE64.match(source):
        header, _, data = source.rpartition(",")
        try:
            is_base64 = not header or header.endswith(";base64")
            return Image(where, base64.b64decode(data + "==") if is_base64 else unquote_to_bytes(data))
        except ValueError:
            raise bad_record(where, "has an image whose base64 is damaged", code="image-damaged") from None
    if source.startswith("file://"):
        source = unquote(urlsplit(source).path)
    if folder is None or re.match(r"\w{2,}://", source):
        remedy = "mqtui fetches no images. Download them, and give their paths in a local data file."
        raise bad_record(where, f"has the remote image {excerpt(source)}", remedy, "image-remote")
    return Image(where, expand(source.replace("\\", "/"), folder))
