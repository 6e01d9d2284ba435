"""What speculative decoding with a checkpoint's MTP head adds to the memory of serving it in vLLM."""

from dataclasses import replace

from mqtui.checkpoint.checkpoint import Checkpoint
from mqtui.runtimes.serving.architecture import Attention, RecurrentState
from mqtui.runtimes.serving.cache import plan_cache
from mqtui.runtimes.serving.figures import Serving
from mqtui.runtimes.serving.kernels import DRAFT_TOKENS
from mqtui.runtimes.serving.weights import Sharding
from mqtui.runtimes.vllm_draft import layer_contents

_COPIES = ("embed_tokens", "shared_head.head")
"""vLLM frees a head's copies of these, and lets the draft share the model's own."""


def with_draft(checkpoint: Checkpoint, serving: Serving) -> Serving | None:
    """The same target with the draft model loaded, or None if its memory is unknown."""
    inventory, ranks, mixers = serving.inventory, serving.target.gpus, serving.model.mixers or ()
    attention = [mixer for mixer in mixers if isinstance(mixer, Attention)]
    if serving.weights_bytes is None or not attention:
        return None
    held = (own for own in inventory.mtp.modules if not own.name.endswith(_COPIES))
    draft_bytes = Sharding(checkpoint, ranks).held_bytes(held, serving.value_bytes)
    # A convolution also remembers the proposed tokens, which may yet be rejected.
    longer = (
        own._replace(past_tokens=own.past_tokens + DRAFT_TOKENS) if isinstance(own, RecurrentState) else own
        for own in mixers
    )
    blocks = attention[-1:] * len(layer_contents(inventory.mtp).keys() - {""})
    cache_value_bytes = 1 if serving.is_fp8_cache else serving.value_bytes
    return replace(
        serving,
        weights_bytes=serving.weights_bytes + draft_bytes,
        cache=plan_cache([*longer, *blocks], ranks, cache_value_bytes, DRAFT_TOKENS),
        draft_tokens=DRAFT_TOKENS,
        problems=(),
        alternatives="",
    )
