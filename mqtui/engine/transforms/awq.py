"""AWQ: enlarge the columns that meet large inputs, and shrink those inputs where they are produced.

Lin et al., arXiv:2306.00978. `mqtui.plan.awq` says which modules pair up.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor

from mqtui.engine.calibration.hessian import hessian_of
from mqtui.engine.calibration.observe import LayerInput, observing
from mqtui.engine.model.blocks import hidden_in
from mqtui.engine.model.step import Step
from mqtui.engine.model.streamed import StreamedModel
from mqtui.engine.quantize.quantizer import Quantizer
from mqtui.engine.transforms.block import LoadedBlock, Transformed
from mqtui.plan.awq import AwqPlan, Pair

# Scales are the inputs' root mean square to one of these powers. Zero leaves the pair as it is.
_EXPONENTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8)
# Keeps rescaled weights far from the limits of fp16.
_LARGEST_SCALE = 32.0
_PROBE_TOLERANCE = 0.05


def rescale(planned: AwqPlan, block: LoadedBlock) -> Transformed:
    streamed, step, linears, quantizers, ranks = block
    wanted = [pair for pair in planned.pairs if any(module.name in linears for module in pair.consumers)]
    if not wanted or not step.call(0):
        return Transformed([], [])
    passed = ranks.by_leader(lambda: [*map(wanted.index, _foldable(wanted, streamed, step))])
    pairs = [wanted[index] for index in passed]
    skipped = [pair.producer.name for pair in wanted if pair not in pairs]
    consumers = (module.name for pair in pairs for module in pair.consumers)
    watched = {name: linears[name] for name in consumers if name in quantizers}
    with observing(watched, keep=watched, storage=step.storage, ranks=ranks) as seen:
        step.run_until_stopped()
    pairs = [pair for pair in pairs if any(module.name in seen for module in pair.consumers)]
    for pair in pairs:
        scales = ranks.gather(_search(pair, streamed, seen, quantizers).cpu())[0]
        _fold(pair, scales.to(streamed.device), streamed)
    return Transformed([tensor for pair in pairs for tensor in pair.tensors], skipped)


def _foldable(pairs: list[Pair], streamed: StreamedModel, step: Step) -> list[Pair]:
    """The pairs that really keep the block's function, which names alone cannot promise.

    Each kind is tried with scales far apart. They are powers of two, so a true pair changes next to nothing.
    """
    pairs = [pair for pair in pairs if all(tensor in streamed.targets for tensor in pair.tensors)]
    if not (call := step.call(0)):
        return []
    before = hidden_in(step.run(0)).float()
    update = (before - call[0][0].to(before)).norm(dim=-1).median()
    passed = set()
    for kind, group in groupby(sorted(pairs, key=lambda pair: pair.kind), key=lambda pair: pair.kind):
        alike = list(group)
        with _restoring(streamed, alike):
            for pair in alike:
                channels = torch.arange(pair.producer.shape[0], device=streamed.device)
                _fold(pair, 4.0 ** (channels % 3 - 1), streamed)
            if (hidden_in(step.run(0)).float() - before).norm(dim=-1).median() <= _PROBE_TOLERANCE * update:
                passed.add(kind)
    return [pair for pair in pairs if pair.kind in passed]


def _search(
    pair: Pair, streamed: StreamedModel, seen: Mapping[str, LayerInput], quantizers: Mapping[str, Quantizer]
) -> Tensor:
    """The producer's scales with the least output error, summed over the consumers in `seen`."""
    inputs = list(dict.fromkeys(seen[module.name] for module in pair.consumers if module.name in seen))
    squares = torch.stack([source.importance() * source.tokens for source in inputs]).sum(0)
    width = pair.producer.shape[0] // pair.kv_heads
    level = squares.view(pair.kv_heads, -1, width).mean(1).flatten().log() / 2
    choices = [((level - level.mean()) * exponent).exp() for exponent in _EXPONENTS]
    choices = [scales.clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE) for scales in choices]

    losses = torch.zeros(len(choices), device=streamed.device)
    for source in inputs:
        hessian, importance = hessian_of(source, streamed.device), source.importance()
        for name in source.readers:
            weight = streamed.parameter(f"{name}.weight").float()
            for index, scales in enumerate(choices):
                columns = _for_columns(pair, scales)
                stored = quantizers[name].round_trip(weight * columns, importance / columns**2)
                error = stored / columns - weight
                losses[index] += (error @ hessian).mul_(error).sum()
    return choices[int(losses.nan_to_num(torch.inf).argmin())]


def _fold(pair: Pair, scales: Tensor, streamed: StreamedModel) -> None:
    """Divide the producer's channels by `scales` and multiply the consumers' columns, in place."""
    key = f"{pair.producer.name}.weight"
    weight = streamed.parameter(key)
    if weight.ndim == 1:
        scales = _rescale_norm(weight, scales, _gain_offset(streamed, key))
    else:
        weight.copy_(weight / scales[:, None])
    if "bias" in pair.producer.tensors:
        bias = streamed.parameter(f"{pair.producer.name}.bias")
        bias.copy_(bias / scales)
    for module in pair.consumers:
        weight = streamed.parameter(f"{module.name}.weight")
        weight.copy_(weight * _for_columns(pair, scales))


def _rescale_norm(weight: Tensor, scales: Tensor, offset: float) -> Tensor:
    """Returns the scales that took effect once the weight was rounded, so that rounding costs nothing."""
    gain = weight.float() + offset
    rescaled = (gain / scales - offset).to(weight.dtype)
    new_gain = rescaled.float() + offset
    weight.copy_(rescaled.where(new_gain != 0, weight))
    return (gain / new_gain).where(new_gain != 0, 1.0)


def _gain_offset(streamed: StreamedModel, key: str) -> float:
    """1 for norms that multiply by 1 + weight, as Gemma's and Qwen3.5's do; otherwise 0."""
    norm, weight = streamed.owner(streamed.targets[key]), streamed.parameter(key)
    x = torch.linspace(-1, 1, len(weight)).to(weight)[None, None]
    zeroed = {name: torch.zeros_like(parameter) for name, parameter in norm.named_parameters()}
    return float(torch.func.functional_call(norm, zeroed, x).any())


def _for_columns(pair: Pair, scales: Tensor) -> Tensor:
    repeats = pair.consumers[0].shape[1] // len(scales)
    return scales.view(pair.kv_heads, 1, -1).expand(-1, repeats, -1).flatten()


@contextmanager
def _restoring(streamed: StreamedModel, pairs: list[Pair]) -> Iterator[None]:
    saved = {key: streamed.parameter(key).to("cpu", copy=True) for pair in pairs for key in pair.tensors}
    yield
    for key, tensor in saved.items():
        streamed.parameter(key).copy_(tensor)
