import pytest
import torch
from support import tiny
from support.commands import group, messages, plan
from support.families import FAMILIES
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from mqtui import open_checkpoint


def role_by_class(model, name):
    """What the classes around a parameter say it is. Our rules see only names."""
    parts = name.split(".")
    chain = [model.get_submodule(".".join(parts[:end])) for end in range(1, len(parts))]
    classes = " ".join(type(module).__name__ for module in chain)
    owner = chain[-1] if chain else model
    if owner is model.get_output_embeddings():
        return "lm_head"
    if "Experts" in classes:
        return "moe.routed"
    narrow = isinstance(owner, torch.nn.Linear) and owner.out_features <= 8
    if not isinstance(owner, torch.nn.Linear | Conv1D) or narrow or "Head" in classes:
        return None
    if "Vision" in classes or "Projector" in classes:
        return "vision"
    if "Attention" in classes or "DeltaNet" in classes:
        return "attention"
    return "moe.shared" if "moe" in type(chain[-3]).__name__.lower().removesuffix("block")[-3:] else "mlp"


@pytest.mark.parametrize("family", FAMILIES)
def test_roles_agree_with_the_real_module_classes(tmp_path, family):
    model = tiny.build(family)
    model.save_pretrained(tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    roles = {
        tensor.name: module.role
        for module in checkpoint.modules.values()
        for tensor in module.tensors.values()
    }
    compared = set()
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and not name.endswith("bias"):
            for stored in revert_weight_conversion(model, {name: parameter.data}):
                assert roles[stored] == role_by_class(model, name), stored
                compared.add(roles[stored])
    assert "attention" in compared and compared & {"mlp", "moe.routed"}


def test_a_matrix_that_no_rule_knows_is_listed_and_left_alone(llama, tmp_path):
    weights = tiny.tensors(llama) | {"model.layers.0.mlp.oddity.weight": torch.ones(128, 128)}
    planned = plan(tiny.rewrite(llama, tmp_path, weights), group("linear", "W4A16"))
    assert planned.entry_of["model.layers.0.mlp.oddity"].action == "keep"
    assert "model.layers.0.mlp.oddity have no known role" in messages(planned, "note")


def test_layers_past_the_last_are_mtp_blocks(llama, tmp_path):
    source = tiny.rewrite(llama, tmp_path, num_hidden_layers=1, num_nextn_predict_layers=1)
    planned = plan(source, group("linear", "W4A16"), exclude=["mtp"])
    assert {entry.module.layer for entry in planned.entries if entry.scheme} == {0}


def test_the_embedding_role_takes_the_embedding_of_tokens_alone(tmp_path):
    planned = plan(tiny.save("opt", tmp_path), group("embedding", "W8A16"), runtimes=[])
    assert [entry.module.name for entry in planned.entries if entry.scheme] == ["model.decoder.embed_tokens"]
    assert "by name" not in messages(planned, "warning")
