"""Ordinary training code goes on working with the record in a model of one's own."""

import copy

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin

import ghostprefix
from ghostprefix.ghost import learned_in
from tests import own
from tests.oracle import error, tokens

IDS = tokens(2, 7)


def test_the_record_survives_arithmetic():
    model = ghostprefix.wrap(own.net().float(), n=0.5)
    average, state = copy.deepcopy(model), model.state_dict()
    for _ in range(50):
        for kept, new in zip(average.state_dict().values(), state.values(), strict=True):
            kept.lerp_(new, 0.1)
    for mix in (lambda x: (x + x + x) / 3, lambda x: x + x, lambda x: x.bfloat16(), lambda x: 0.3 * x + 0.7 * x):
        mixed = {name: mix(x) for name, x in state.items()}
        assert average.bfloat16().load_state_dict(mixed) == ([], [])
        with pytest.raises(ValueError, match=r"trained with softmax_0\.5"):
            ghostprefix.wrap(own.net()).load_state_dict(mixed)
    assert torch.equal(average.state_dict()["ghostprefix_record"], state["ghostprefix_record"])
    assert not [*ghostprefix.unwrap(average).buffers()]


def test_accelerates_loader(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    torch.save((model := ghostprefix.wrap(own.net(), n=2)).state_dict(), file := str(tmp_path / "weights.bin"))
    with accelerate.init_empty_weights():
        same, other = (ghostprefix.wrap(own.Net(own.Mixer(), own.Mixer()).double(), n=n) for n in (2, 3))
    assert error(accelerate.load_checkpoint_and_dispatch(same, file, device_map="auto")(IDS), model(IDS)) == 0
    with pytest.raises(ValueError, match="trained with softmax_2"):
        accelerate.load_checkpoint_and_dispatch(other, file, device_map={"": "cpu"})
    with pytest.raises(ValueError, match="trained with the ghost"):
        accelerate.load_checkpoint_and_dispatch(own.net(), file, device_map={"": "cpu"})


def test_a_load_that_is_not_strict_is_right_or_an_error(tmp_path):
    class Shared(own.Mixer, PyTorchModelHubMixin):
        pass

    model, x = ghostprefix.wrap(Shared(), n=2), torch.randn(1, 3, 16)
    model.save_pretrained(tmp_path)
    assert torch.equal(Shared.from_pretrained(tmp_path)(x), model(x))
    ghostprefix.wrap(model, learn_n=True, inputs=x).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"trained with the ghost.*wrap\(model, n=2, learn_n=True"):
        Shared.from_pretrained(tmp_path)
    ghostprefix.wrap((partly := own.net()).blocks[0])
    with pytest.raises(ValueError, match="does not have it there"):
        partly.load_state_dict(ghostprefix.wrap(own.net()).state_dict(), strict=False)


def test_the_users_word_is_in_the_record():
    def wrapped():
        return ghostprefix.wrap(own.net(), inputs=IDS, is_attention={"blocks.1.*": False})

    state = wrapped().state_dict()
    assert wrapped().load_state_dict(state) == ([], [])
    with pytest.raises(ValueError, match=r"blocks\.1\.mixer.*the same `is_attention`"):
        ghostprefix.wrap(own.net()).load_state_dict(state)
    with pytest.raises(ValueError, match="trained with the ghost"):
        own.net().load_state_dict(state, strict=False)


@pytest.mark.parametrize("learn_n", [False, True])
def test_an_adapter_brings_its_ghost(learn_n, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False)
    model = peft.get_peft_model(ghostprefix.wrap(own.net(), n=2, learn_n=learn_n, inputs=IDS), config)
    for log_n in learned_in(model).values():
        log_n.data += 1
    model.save_pretrained(tmp_path)
    base = ghostprefix.wrap(own.net(), learn_n=True, inputs=IDS) if learn_n else own.net()
    assert error(peft.PeftModel.from_pretrained(base, tmp_path)(IDS), model(IDS)) < 1e-6
    with pytest.raises(ValueError, match="First wrap its base with n=2"):
        peft.PeftModel.from_pretrained(ghostprefix.wrap(own.net(), n=3), tmp_path)
    ghostprefix.wrap((partly := own.net()).blocks[0])
    with pytest.raises(ValueError, match="only a part"):
        peft.get_peft_model(partly, config).save_pretrained(tmp_path)
