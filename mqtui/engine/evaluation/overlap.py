"""Whether a candidate was calibrated on the text that it is now scored on, which would flatter it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.comparison.options import data_file
from mqtui.comparison.repair import preset_of
from mqtui.data.documents import parse_document
from mqtui.data.files import Files
from mqtui.engine.evaluation.corpus import Sample
from mqtui.errors import InputError
from mqtui.preset.model import Preset

_PROBED_SAMPLES, _PROBE_CHARACTERS, _FEWEST_CHARACTERS = 64, 60, 20
_PIECE_TOKENS = 1 << 16
_MOST_CHARACTERS = 50_000_000  # of a calibration file, which takes a few seconds to search
_NOT_LETTERS = re.compile(r"[\W_]+")


def calibration_data(checkpoint: Checkpoint) -> str | None:
    """The file or Hub data set, for one of mqtui's outputs that used any."""
    preset = preset_of(checkpoint)
    if preset is None or not preset.calibration.names_data:
        return None
    return preset.calibration.data if _is_calibrated(preset) else None


def share_seen(data: str, tokenizer: PreTrainedTokenizerBase, samples: Sequence[Sample]) -> float | None:
    """The share of samples that share a passage with the file, ignoring spacing, case and punctuation."""
    probed = samples[:: max(1, len(samples) // _PROBED_SAMPLES)]
    unseen = [probes for sample in probed if (probes := _probes(tokenizer, sample))]
    count, path = len(unseen), data_file(data)
    if not (path and count):
        return None
    try:
        for text in _texts(path, tokenizer):
            unseen = [probes for probes in unseen if not any(probe in text for probe in probes)]
    except InputError:  # it has been moved or changed, or is on the machine of whoever made the candidate
        return None
    return 1 - len(unseen) / count


def _is_calibrated(preset: Preset) -> bool:
    schemes = filter(None, (group.target() for group in preset.groups))
    has_scales = preset.kv_cache or any(scheme.input_scale_name for scheme in schemes)
    return bool(has_scales) or any(group.needs_calibration for group in preset.groups)


def _letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text).casefold()


def _probes(tokenizer: PreTrainedTokenizerBase, sample: Sample) -> set[str]:
    """From the start, the middle and the end of what is scored."""
    text = _letters(str(tokenizer.decode(sample.targets or sample.rows[0], skip_special_tokens=True)))
    last = max(0, len(text) - _PROBE_CHARACTERS)
    starts = (0, last // 2, last) if len(text) >= _FEWEST_CHARACTERS else ()
    return {text[start : start + _PROBE_CHARACTERS] for start in starts}


def _texts(path: Path, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    characters = 0
    for document in map(parse_document, Files(path, row_tokens=_PIECE_TOKENS)):
        text = document.text
        if isinstance(document.content, list):
            text = str(tokenizer.decode(document.content, skip_special_tokens=True))
        yield _letters(text)
        if (characters := characters + len(text)) > _MOST_CHARACTERS:
            return
