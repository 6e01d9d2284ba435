"""The files that travel with a checkpoint's weights."""

from pathlib import PurePosixPath

from mqtui.checkpoint.files import CONFIG, MANIFEST, PRESET_AS_RUN, QUANTIZATION_FILES
from mqtui.checkpoint.sources import Source

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_WEIGHTS = (".safetensors", *_PICKLES, ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite")
_STALE = (CONFIG, MANIFEST, PRESET_AS_RUN, "recipe.yaml", "quantization_config.json", *QUANTIZATION_FILES)


def side_files(source: Source) -> list[str]:
    """Tokenizer, processor, licence and code; never weights in any form, nor folders that hold some."""
    paths = [PurePosixPath(file) for file in source.files]
    exports = {path.parts[0] for path in paths if len(path.parts) > 1 and path.suffix in _WEIGHTS}
    return [
        str(path)
        for path in paths
        if path.parts[0] not in exports
        and not path.parts[0].startswith(".")
        and path.suffix not in _WEIGHTS
        and not path.name.endswith(".index.json")
        and str(path) not in _STALE
    ]
