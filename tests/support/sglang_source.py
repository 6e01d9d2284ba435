"""Single files of SGLang, run without the rest of it. Whatever else they import from it is a stand-in."""

import re
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch

from mqtui.checkpoint.roles import FUSED_SETS

_QUANTIZATION = "sglang.srt.layers.quantization"
_PACKAGE = f"{_QUANTIZATION}.compressed_tensors"
_SCHEMES = {
    "CompressedTensorsWNA16": "wNa16",
    "CompressedTensorsWNA16MoE": "wNa16_moe",
    "CompressedTensorsW4A16Fp4": "w4a16_nvfp4",
    "CompressedTensorsW4A16Mxfp4": "w4a16_mxfp4",
}
_FUSED_NAMES = {part: name for name, parts in FUSED_SETS.items() for part in parts}


class _StandIns(MagicMock):
    """Any name imported from it is a kernel that every GPU has, or a test for a platform, which says no."""

    def _get_child_mock(self, name="", **_):
        if (name or "").startswith("is_"):
            return lambda *_: False
        stand_in = MagicMock()
        stand_in.get_min_capability.return_value = stand_in.return_value.get_min_capability.return_value = 0
        return stand_in


class _ShapeAccepted(Exception):
    """Stops Marlin's repacking, which needs a GPU, after its check of the shape."""


def _parameter(data, **_):
    return torch.nn.Parameter(data, requires_grad=False)


class SGLang:
    def __init__(self, folder):
        self._folder = folder
        self._module(f"{_QUANTIZATION}.base_config").QuantizationConfig = object
        self._module(f"{_QUANTIZATION}.base_config").LinearMethodBase = object
        utils, schemes = self._module(f"{_QUANTIZATION}.utils"), self._module(f"{_PACKAGE}.schemes")
        utils._FALLBACK_FUSED_SHARDS, utils.get_scalar_types = {}, lambda: (MagicMock(), MagicMock())
        for bases in (schemes, self._module(f"{_PACKAGE}.schemes.compressed_tensors_scheme")):
            bases.CompressedTensorsLinearScheme = bases.CompressedTensorsMoEScheme = object
        schemes.WNA16_SUPPORTED_BITS = [4, 8]
        for name, file in _SCHEMES.items():
            module = self._run(f"{_PACKAGE}.schemes.compressed_tensors_{file}")
            vars(module).update({key: _parameter for key in vars(module) if key.endswith("Parameter")})
            module.MarlinLinearLayerConfig = SimpleNamespace
            module.marlin_make_workspace = MagicMock(side_effect=_ShapeAccepted)
            setattr(schemes, name, getattr(module, name))
        self.matching = self._run(f"{_PACKAGE}.utils")
        self._parser = self._run(f"{_PACKAGE}.compressed_tensors")
        self._parser.get_moe_runner_backend = _StandIns
        self._parser.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
        self._deepseek = self._run("sglang.srt.models.deepseek_common.deepseek_weight_loader")
        self._deepseek._refresh_indexer_x_projections = self._deepseek._mxfp8_weight_scale = lambda *_: None

    def text(self, name):
        return Path(self._folder, *name.split(".")).with_suffix(".py").read_text()

    def _module(self, name):
        return sys.modules.setdefault(name, _StandIns())

    def _run(self, name):
        for imported in re.findall(r"^\s*from (sglang\S*) import", self.text(name), re.MULTILINE):
            self._module(imported)
        module = sys.modules[name] = ModuleType(name)
        exec(compile(self.text(name), name, "exec"), vars(module))
        return module

    def config(self, quantization):
        return self._parser.CompressedTensorsConfig.from_config(
            quantization | {"packed_modules_mapping": FUSED_SETS}
        )

    def objection(self, plan, **changes):
        """Build every layer under the name that SGLang would give it. `changes` are to the written config."""
        config = self.config(plan.quantization_config | changes)
        for entry in plan.entries:
            if entry.module.kind not in ("other", "embedding"):
                try:
                    scheme = self._scheme(config, plan, entry.module)
                except Exception as error:
                    return f"{entry.name}: {error!r}"
                if (scheme is None) != (entry.scheme is None):
                    return f"{entry.name} is built {'dense' if scheme is None else 'quantized'}"
        return None

    def _scheme(self, config, plan, module):
        layer, (parent, dot, leaf) = torch.nn.Module(), module.name.rpartition(".")
        if module.role == "moe.routed":
            return config.get_moe_scheme(layer, module.name.partition(".experts.")[0] + ".experts")
        if module.role == "lm_head":
            return config.get_lm_head_scheme(layer, module.name)
        scheme = layer.scheme = config.get_linear_scheme(layer, parent + dot + _FUSED_NAMES.get(leaf, leaf))
        if type(scheme).__name__ in _SCHEMES:
            outputs, inputs = [own.shape[0] for own in plan.checkpoint.fused_set(module)], module.shape[1]
            sizes = {"output_size": sum(outputs), "input_size": inputs, "input_size_per_partition": inputs}
            build = partial(scheme.create_weights, params_dtype=torch.bfloat16, weight_loader=None)
            build(layer, output_partition_sizes=outputs, **sizes)
            if leaf == "kv_b_proj":
                self._absorb(layer, outputs[0])
            if type(scheme).__name__ == "CompressedTensorsWNA16":
                with suppress(_ShapeAccepted):
                    scheme.process_weights_after_loading(layer)
        return scheme

    def _absorb(self, layer, outputs):
        layer.quant_method = self._parser.CompressedTensorsLinearMethod(MagicMock())
        attention = MagicMock(kv_b_proj=layer, qk_nope_head_dim=outputs // 2, v_head_dim=outputs // 2)
        model = SimpleNamespace(start_layer=0, end_layer=1, layers=[SimpleNamespace(self_attn=attention)])
        self._deepseek.DeepseekV2WeightLoaderMixin.post_load_weights(MagicMock(model=model))
