import json
from dataclasses import replace
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from llm.chat import Renderer
from llm.engine.engine import Engine, EngineSettings
from llm.engine.request import Request, Sampling
from llm.errors import UserError
from llm.messages import Conversation
from llm.model.hf_config import from_hf, to_hf
from llm.model.hf_weights import save_weights
from llm.model.stored import Model
from llm.sharing import JOB_FOLDER
from llm.storage import Location, fingerprint
from llm.train.finetune import FinetuneSettings
from tests.helpers import CONFIG, CPU, outputs_of, user

SHAPE = {
    "vocab_size": 420,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "gpt2": lambda: transformers.GPT2Config(vocab_size=420, n_embd=32, n_layer=2, n_head=4),
    "llama2": lambda: transformers.LlamaConfig(**SHAPE, attention_bias=True, mlp_bias=True),
    "llama3": lambda: transformers.LlamaConfig(**SHAPE, rope_parameters=LLAMA_3),
    "mistral": lambda: transformers.MistralConfig(**SHAPE, head_dim=16),
    "qwen2": lambda: transformers.Qwen2Config(**SHAPE, tie_word_embeddings=True),
    "qwen3": lambda: transformers.Qwen3Config(**SHAPE, head_dim=16),
}
IDS = torch.randint(400, (100,), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_goes_in_and_out_sharded_or_not(family, tokenizer, tmp_path):
    torch.manual_seed(0)
    theirs = AutoModelForCausalLM.from_config(FAMILIES[family]()).eval()
    for parameter in theirs.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    expected = theirs(IDS[None]).logits[0]
    theirs.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    tokenizer.save(Location.of(tmp_path / "in"))

    model = Model.open(str(tmp_path / "in"))
    ours = outputs_of(model.build(CPU, torch.float32), IDS)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)

    for shard_bytes in (40_000, 1 << 30):
        out = Location.of(tmp_path / str(shard_bytes))
        save_weights(out, model.config, model.weights, shard_bytes)
        model.save_description(out)
        assert Model.open(str(out)).config == model.config
        again = AutoModelForCausalLM.from_pretrained(str(out))
        torch.testing.assert_close(again(IDS[None]).logits[0], ours, atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_reward_model_scores_the_same_in_transformers(scorer, tmp_path):
    scorer.save(Location.of(tmp_path))
    ids = torch.tensor([*IDS[:9], scorer.stop_ids[0]])
    theirs = AutoModelForSequenceClassification.from_pretrained(tmp_path)(ids[None]).logits.item()
    assert outputs_of(scorer.build(CPU, torch.float32), ids)[-1] == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type = 'yarn'"),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, "rope_type = 'linear'"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"use_sliding_window": True, "sliding_window": 16}, "sliding_window = 16"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "gemma"}, "model_type 'gemma'"),
    ],
)
def test_maths_that_we_lack_is_refused_by_name(change, named):
    with pytest.raises(UserError, match=named):
        from_hf(to_hf(CONFIG) | change)


def test_a_base_model_grows_rows_for_our_template(from_hub):
    model = Model.open(from_hub("openai-community/gpt2"), chat_template="default")
    assert model.config.vocab_size == len(model.weights("embed.weight")) == 50_257 + 6
    assert model.tokenizer.decode(model.stop_ids, keep_special=True) == "<|end|><|endoftext|>"


def test_weights_that_disagree_with_the_config_are_refused(model, tmp_path):
    model.save(Location.of(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(to_hf(replace(CONFIG, mlp_width=8))))
    with pytest.raises(UserError, match=r"disagrees with config\.json"):
        Model.open(str(tmp_path)).build(CPU, torch.float32)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
@pytest.mark.slow
def test_a_published_model_matches_transformers(name, from_hub):
    folder, text = from_hub(name), "The capital of France, and 2 facts about it:"
    model, theirs = (
        Model.open(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    ids = model.tokenizer.encode_prompt(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    if model.tokenizer.chat_template:
        ids = Renderer(model.tokenizer).prompt(Conversation.parse([user(text)]))
    ours = outputs_of(model.build(CPU, torch.float32), ids)
    logits = theirs(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(ours.log_softmax(1), logits.log_softmax(1), atol=1e-3, rtol=0)

    greedy = Sampling(max_tokens=24, temperature=0, stop_ids=tuple(model.stop_ids))
    (request,) = Engine(model, EngineSettings(precision="fp32")).run([Request(ids, greedy)])
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)
    assert request.tokens == expected[0].tolist()


@pytest.mark.slow
@torch.no_grad()
def test_gpt2_keeps_its_probabilities_in_bf16(from_hub):
    folder = from_hub("openai-community/gpt2")
    model, theirs = Model.open(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = model.tokenizer.encode(topics["assert"])[:64]
    exact = theirs(torch.tensor([ids])).logits[0].log_softmax(1)
    ours = outputs_of(model.build(CPU, torch.bfloat16), ids).float().log_softmax(1)
    assert (exact.exp() * (exact - ours)).sum(1).mean() < 1e-3  # As it is stored, about 7e-3.


def test_a_changed_config_makes_another_model(model, tmp_path):
    model.save(Location.of(tmp_path))
    before = Model.open(str(tmp_path)).fingerprint
    (tmp_path / "config.json").write_text(json.dumps(to_hf(replace(CONFIG, norm_eps=0.1))))
    assert Model.open(str(tmp_path)).fingerprint != before


def test_an_adapters_base_outlasts_the_job_that_brought_it(model, tmp_path):
    model.save(shipped := Location.of(f"{tmp_path}{JOB_FOLDER}base"))
    settings = FinetuneSettings(model=shipped.uri, data=[], lora=2, out=str(tmp_path / "out"))
    entry = settings.adapt(Model.open(shipped.uri)).adapter_entry
    shipped.delete()
    assert fingerprint(Model.open(entry["base"]).files) == entry["fingerprint"]
