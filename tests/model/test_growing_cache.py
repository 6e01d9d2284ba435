import pytest
import torch
from support.predictions import TOKENS, stock
from support.tiny import save_narrow

from mqtui.engine.model.growing_cache import growing_in_place


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen3_5_text", "deepseek_v4"])
def test_a_cache_that_grows_in_place_gives_the_logits_of_transformers_own(family, tmp_path):
    model = stock(save_narrow(family, tmp_path))
    options = {"max_length": 12, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS[:, :2], **options)
    with growing_in_place(model, 12):
        found = model.generate(TOKENS[:, :2], **options)
    torch.testing.assert_close(found.logits, expected.logits)


def test_keys_stay_where_they_are(tmp_path):
    model, places = stock(save_narrow("llama", tmp_path)), []
    with growing_in_place(model, 12):
        model.register_forward_hook(
            lambda _, __, output: places.append(output.past_key_values.layers[0].keys.data_ptr())
        )
        model.generate(TOKENS[:, :2], max_length=12)
    assert len(places) == 10 and len(set(places)) == 1
