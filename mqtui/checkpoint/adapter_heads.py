"""What training did to the ends of a model: a grown vocabulary, an untied head, or a head for a task."""

import re
from dataclasses import replace
from typing import Any

from mqtui.checkpoint.adapter_base import Base
from mqtui.checkpoint.adapter_overlay import Overlay, Target, loaded_name
from mqtui.checkpoint.adapter_settings import AdapterSettings
from mqtui.checkpoint.headers import TensorInfo
from mqtui.checkpoint.roles import TOKEN_EMBEDDINGS, text_config, text_tables
from mqtui.errors import Problem

_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|qa_outputs)(\.\w+)?\.(weight|bias)")
_LAST_LAYER = re.compile(r"(score|classifier(\.out_proj)?)\.weight")
_TOKEN_HEAD = re.compile(r"(cls|lm_head|vocab_(transform|layer_norm|projector))\.")


def with_task_head(
    base: Base,
    targets: dict[str, Target],
    config: dict[str, Any],
    tensors: list[TensorInfo],
    settings: AdapterSettings,
) -> dict[str, Target] | None:
    """If training gave the model a classifier's head, update the config, and return the targets with that
    head in place of the base's."""
    head = {name: tensor for tensor in tensors if _TASK_HEAD.fullmatch(name := loaded_name(tensor))}
    head = {name: tensor for name, tensor in head.items() if ".original_module." not in name}
    trained_class = str(settings.auto_mapping.get("base_model_class"))
    task = _TASKS.get(settings.task_type or "") or next(filter(trained_class.endswith, _TASKS.values()), None)
    is_stored = all(name in targets and targets[name].tensor.shape == head[name].shape for name in head)
    if is_stored or not task or not isinstance(classes := config.get("architectures"), list):
        return None
    config["architectures"] = [re.sub(r"(For[A-Z]\w+|LMHeadModel|Model)$", task, str(own)) for own in classes]
    for name in filter(_LAST_LAYER.fullmatch, head):
        labels = [f"LABEL_{index}" for index in range(sum(head[name].shape[:1]))]
        config["id2label"] = {str(index): label for index, label in enumerate(labels)}
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        config.pop("num_labels", None)
    kept = {
        name: own
        for name, own in targets.items()
        if own.module.role != "lm_head" and not (_TOKEN_HEAD.match(name) or _TASK_HEAD.fullmatch(name))
    }
    last = max(kept.values(), key=lambda own: (own.tensor.file, own.tensor.offset))
    return kept | {
        name: Target(last.tensor._replace(name=name, dtype=base.float_dtype, shape=tensor.shape), last.module)
        for name, tensor in head.items()
    }


def update_vocabulary(overlay: Overlay, config: dict[str, Any]) -> list[Problem]:
    """Update the config if training has grown the vocabulary or untied the head from the embedding."""
    changes, targets = overlay.changes, overlay.targets
    weights = {name: own.module for name, own in targets.items() if name.endswith(".weight")}
    tied = overlay.base.tied_head
    heads = [name for name, module in weights.items() if module.role == "lm_head" and len(module.shape) == 2]
    embeddings = [
        name
        for name, module in weights.items()
        if name.split(".")[-2] in TOKEN_EMBEDDINGS and len(module.shape) == 2 and not module.place.mtp
    ]
    pair = [*embeddings[:1], *heads[:1]]
    resizable = {*pair, *(f"{head.removesuffix('weight')}bias" for head in heads)}
    for name, change in changes.items():
        if change.shape != change.base.shape and name not in resizable:
            raise overlay.misfit(f"{name} is {list(change.shape)} in it, but {list(change.base.shape)} there")
    if not changes.keys() & pair:
        return []
    is_tied = tied or config.get("tie_word_embeddings", text_config(config).get("tie_word_embeddings"))
    unties = len(pair) == 2 and bool(is_tied) and _share_or_untie(overlay, *pair)
    sizes = {(changes.get(name) or targets[name].tensor).shape[0] for name in pair}
    is_resized = sizes != {targets[name].tensor.shape[0] for name in pair}
    if is_resized and len(sizes) > 1:
        counts = f"{min(sizes):,} and {max(sizes):,} tokens"
        raise overlay.misfit(f"it holds only one of its embedding and head, so they would have {counts}")
    if tied and heads and not unties:
        changes.pop(heads[0], None)
    for table in text_tables(config):
        table |= {"vocab_size": max(sizes)} if is_resized and "vocab_size" in table else {}
        table |= {"tie_word_embeddings": False} if unties else {}
    if not unties:
        return []
    cause = "The adapter was trained with a head that differs from the embedding, so both are stored."
    if any(changes[name].loras for name in pair) and not overlay.copied.intersection(pair):
        cause += (
            " That is PEFT's merge into an untied base (tie_word_embeddings=False). Into a tied one, PEFT"
            " adds each LoRA to both, which is not the model that was trained."
        )
    return [Problem("note", cause, code="adapter-unties-head", module=weights[heads[0]].name)]


def _share_or_untie(overlay: Overlay, embedding_name: str, head_name: str) -> bool:
    """Return whether head and embedding differed in training, in which case both must be stored."""
    is_head_alone = embedding_name not in overlay.changes
    own = {name: overlay.change(name) for name in (embedding_name, head_name)}
    embedding, head = own.values()
    sharing = [change for name, change in own.items() if name not in overlay.copied]
    if shared := next((change for change in sharing if change.saved), None):
        for change in own.values():
            if not change.saved:
                change.saved, change.shape = shared.saved, shared.shape
    if not head.tokens and head_name not in overlay.copied:
        head.tokens = embedding.tokens
    if overlay.settings.ensure_weight_tying and not is_head_alone:
        differ = head_name in overlay.copied and embedding_name not in overlay.copied
    else:
        differ = len(sharing) < 2 or bool(embedding.loras or head.loras)
    differ |= (head.tokens and head.tokens.ids) != (embedding.tokens and embedding.tokens.ids)
    if not differ:
        overlay.changes[head_name] = replace(embedding, base=head.base, quantized=head.quantized)
    return differ
