"""Tiny vision models with their families' real processors, and chats for them."""

import json
from itertools import islice

import torch
import transformers

from mqtui.data.drawing import drawn_chats
from support.families import BYTE_VOCABULARY
from support.tiny import byte_tokenizer, make

_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER = _TEXT | {"num_hidden_layers": 3, "image_size": 32, "patch_size": 8, "initializer_range": 0.1}
_TEXT |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": BYTE_VOCABULARY + 16, "pad_token_id": 0}
_TEXT |= {"max_position_embeddings": 512, "initializer_range": 0.1}
_SQUARE = {"size": {"height": 32, "width": 32}}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
_QWEN_TOWER = {"depth": 3, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2, "patch_size": 8}
_QWEN_TOWER |= {"out_hidden_size": 64, "initializer_range": 0.1}
_QWEN = {
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8}
    | {"size": {"shortest_edge": 256, "longest_edge": 2304}},
}
FAMILIES = {
    "Idefics3": {
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER,
            "pad_token_id": 0,
        },
        "image": "<image>",
        "tokens": {"image_token": "<image>", "fake": "<fake_token_around_image>", "whole": "<global-img>"},
        "images": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 64}}
        | {"max_image_size": {"longest_edge": 32}},
        "processor": {"image_seq_len": 4},
    },
    "Gemma3": {
        "config": {"text_config": _TEXT, "vision_config": _TOWER | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 4},
        "image": "<start_of_image>",
        "tokens": {"image_token": "<soft>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "images": {"image_processor_type": "Gemma3ImageProcessor"} | _SQUARE,
        "processor": {"image_seq_length": 4},
    },
    "Llava": {
        "config": {"text_config": _TEXT | {"model_type": "llama"}}
        | {"vision_config": _TOWER | {"model_type": "clip_vision_model"}},
        "image": "<image>",
        "tokens": {"image_token": "<image>"},
        "images": {"image_processor_type": "CLIPImageProcessor", "do_center_crop": False} | _SQUARE,
        "processor": {"patch_size": 8, "vision_feature_select_strategy": "default"}
        | {"num_additional_image_tokens": 1},
    },
    "Qwen2_5_VL": _QWEN
    | {"config": {"text_config": _TEXT | _QWEN_ROPE, "vision_config": _QWEN_TOWER | {"window_size": 32}}},
    "Qwen3VL": _QWEN
    | {
        "config": {"text_config": _TEXT | _QWEN_ROPE}
        | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}}
    },
}


@torch.no_grad()
def save(family, folder):
    own, tokenizer = FAMILIES[family], byte_tokenizer()
    template = (
        "{% for turn in messages %}<{{ turn.role }}>{% for part in turn.content %}"
        f"{{{{ '{own['image']}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        extra_special_tokens=own["tokens"],
        chat_template=template,
    )
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in own["tokens"] if name.endswith("token")}
    model = make(getattr(transformers, f"{family}ForConditionalGeneration"), own["config"] | ids)
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts as zeros
            parameter.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {"processor_class": f"{family}Processor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(own["images"] | named))
    (folder / "processor_config.json").write_text(json.dumps(own.get("processor", {}) | named))
    return folder


def save_chats(folder, count, seed=1):
    """LLaVA's spelling, with the pictures beside the file."""
    folder.mkdir(exist_ok=True)
    records = []
    for number, chat in enumerate(islice(drawn_chats(seed), count)):
        chat.images[0].open().resize((48, 32 + 16 * (number % 2))).save(folder / f"{number}.png")
        turns = [
            {"from": "human", "value": "<image>\nWhat is it?"},
            {"from": "gpt", "value": f"Leaf {number}."},
        ]
        records.append({"image": f"{number}.png", "conversations": turns})
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "chats.jsonl"
