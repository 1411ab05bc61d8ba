import json

import pytest
import torch
import transformers
from transformers import AutoModelForImageTextToText

import ghostprefix
from tests import zoo
from tests.oracle import TOLERANCE, error, explicit, tokens

pytestmark = pytest.mark.skipif(zoo.IS_TRANSFORMERS_4, reason="these are tested from transformers 5 on")
IMAGE = 95
_QWEN = {"image_token_id": IMAGE, "vision_start_token_id": 94, "vision_end_token_id": 93}
SETTINGS = {
    "llava": {"image_token_index": IMAGE},
    "gemma3": {"image_token_index": IMAGE, "mm_tokens_per_image": 4},
    "mistral3": {"image_token_index": IMAGE},
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
}


def with_an_image(model):
    """An image between two pieces of text, as the type's processor lays it out."""
    kind, seeded = model.config.model_type, torch.Generator().manual_seed(0)
    ids = tokens(1, 16 * (kind == "llava") + 4 * (kind != "llava") + 7) % 80 + 3
    ids[0, 3:-4] = IMAGE
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16, generator=seeded).double()}
    if kind.startswith("qwen"):
        ids[0, 2] = _QWEN["vision_start_token_id"]
        inputs |= {
            "pixel_values": torch.randn(16, 96, generator=seeded).double(),
            "mm_token_type_ids": (ids == IMAGE).long(),
        }
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    more = {"gemma3": {"token_type_ids": (ids == IMAGE).long()}, "mistral3": {"image_sizes": torch.tensor([[16, 16]])}}
    return inputs | more.get(kind, {})


def logits(model):
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model(**with_an_image(model)).logits, model.generate(**with_an_image(model), **options).logits


@pytest.mark.parametrize("backend", zoo.first(["sdpa"], ["eager", "sdpa"]))
@pytest.mark.parametrize("model_type", zoo.first(["llava", "gemma3", "qwen3_vl"], [*SETTINGS]))
def test_the_decoder_is_exact_on_an_image_and_the_tower_stays_stock(model_type, backend, tmp_path, caplog):
    model = zoo.tiny(model_type, backend=backend, **SETTINGS[model_type])
    expected = logits(explicit(model, part="text_config"))
    assert error(logits(model), expected) > 1e-3
    assert error(logits(ghostprefix.wrap(model)), expected) <= TOLERANCE
    assert "The vision tower keeps stock softmax" in caplog.text
    model.save_pretrained(tmp_path)
    for load in (ghostprefix.load, AutoModelForImageTextToText.from_pretrained):
        assert error(logits(load(tmp_path)), expected) <= TOLERANCE


def test_a_text_only_class_gets_the_ghost_and_unwrap_saves_a_stock_folder(tmp_path):
    model = ghostprefix.wrap(zoo.tiny("qwen3_5"))
    model.save_pretrained(tmp_path / "a")
    assert json.loads((tmp_path / "a/config.json").read_text())["text_config"]["model_type"] == "ghostprefix"
    text_only = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a")
    assert type(text_only) is not type(model)
    assert error(text_only(tokens(1, 7)).logits, model(input_ids=tokens(1, 7)).logits) <= TOLERANCE
    ghostprefix.unwrap(ghostprefix.load(tmp_path / "a")).save_pretrained(tmp_path / "b")
    assert "ghostprefix" not in (tmp_path / "b/config.json").read_text()


def test_wrapping_the_decoder_alone_saves_a_whole_model(tmp_path):
    model = zoo.tiny("llava", **SETTINGS["llava"])
    ghostprefix.wrap(model.model.language_model)
    model.save_pretrained(tmp_path)
    assert error(logits(ghostprefix.load(tmp_path)), logits(model)) <= TOLERANCE


@pytest.mark.parametrize("options", zoo.few(1, [[], ["--lora"]]))
@pytest.mark.parametrize("model_type", zoo.first(["llava"], ["llava", "qwen3_5"]))
def test_the_commands_work_on_text_and_leave_the_tower_alone(cli, text_file, tmp_path, model_type, options):
    pytest.importorskip("peft")
    tokenizer, model = zoo.byte_level_tokenizer(), zoo.tiny(model_type).float()
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    short = ["--steps", 2, "--seq-len", 16, "--eval-tokens", 32, "--set", "weight_decay=1"]
    cli("finetune", base, text_file, "-o", out := tmp_path / "out", *short, *options)
    cli("outliers", out, "--tokens", 64, "--seq-len", 32)
    cli("generate", out, "Once", "--max-new-tokens", 2)
    assert cli("verify", out).stdout.endswith("PASSED\n") and (out / "preprocessor_config.json").exists()
    towers = [[p for name, p in each.named_parameters() if "vis" in name] for each in (ghostprefix.load(out), model)]
    assert towers[0] and error(*towers) == 0
