"""Each family against transformers itself."""

import json
from pathlib import Path

import pytest
import torch

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from megatron_ext.weights.families import FAMILIES, REQUIRED
from tests.helpers import command, pretrain, random_documents, write_corpus
from tests.weights.support import SHORT, config_in, evaluate, export, loss_in_transformers, tensors_in

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 64,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 8}
MODELS = {
    "SmolLM2": ("llama", {**SIZES, "tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
    "Llama 3": ("llama", {**SIZES, "rope_parameters": LLAMA_3_ROPE, "head_dim": 16, "max_position_embeddings": 9000}),
    "Llama with biases": ("llama", {**SIZES, "attention_bias": True, "mlp_bias": True}),
    "Mistral": ("mistral", {**SIZES, "sliding_window": 5}),
    "Qwen2": ("qwen2", SIZES),
    "Qwen3": ("qwen3", {**SIZES, "head_dim": 8}),
    "Mixtral": ("mixtral", {**SIZES, "num_local_experts": 4}),
    "Qwen3-MoE": ("qwen3_moe", {**SIZES, **EXPERTS, "norm_topk_prob": True}),
    "Qwen3-MoE, unnormalised": ("qwen3_moe", {**SIZES, **EXPERTS}),
    "GPT-2": ("gpt2", {"vocab_size": 101, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 24}),
}
TOKENS = torch.randint(101, (2, 16), generator=torch.Generator().manual_seed(0))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """With random norms and biases too, which begin as ones and zeros. The files are small, so that there are many."""
    made = {}
    for name, (model_type, settings) in MODELS.items():
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(model_type, **settings, bos_token_id=1, eos_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.15 * torch.randn_like(parameter)
        made[name] = tmp_path_factory.mktemp("model")
        model.save_pretrained(made[name], max_shard_size="30KB")
    return made


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text") / "text", random_documents(12), eod_token=0).prefix


def our_logits(folders, layout):
    """Each tensor rank of the last stage has a part of the vocabulary."""
    world = mx.initialize(layout)
    batch = {"tokens": TOKENS, "labels": TOKENS, "position_ids": torch.arange(16).expand(2, 16)}
    logits = {}
    for name, folder in folders.items():
        model = mx.from_pretrained(world, folder, forward_only=True)
        model[0].eval()
        output = mx.PipelineScheduler(world, model).forward_backward_step(
            [batch], forward_only=True, return_loss=False, return_output_label=True, num_microbatches=1
        )
        logits[name] = output.outputs
    return logits


@pytest.mark.parametrize(
    ("ranks", "layout", "kinds"),
    [
        (1, mx.Layout(2), ""),
        (4, mx.Layout(2, tensor=2, pipeline=2, sequence_parallel=True), ""),
        (4, mx.Layout(2, pipeline=2, expert=2), "mixtral qwen3_moe"),
    ],
)
def test_logits_are_those_of_transformers(folders, ranks, layout, kinds):
    chosen = {name: folder for name, folder in folders.items() if MODELS[name][0] in (kinds.split() or FAMILIES)}
    results = run_on_ranks(our_logits, ranks, chosen, layout)
    for name, folder in chosen.items():
        ours = torch.cat([rank[name][0] for rank in results[-layout.tensor :]], dim=-1)
        theirs = load(folder)(TOKENS).logits.detach()
        assert (ours[..., :101] - theirs).abs().max() < 1e-5, name
        assert ours.softmax(-1)[..., 101:].max() == 0


@pytest.mark.parametrize("name", MODELS)
def test_import_and_export_return_the_same_bits(folders, text, name):
    experts = "--expert-model-parallel-size 2" if "moe" in name.lower() or name == "Mixtral" else ""
    layout = experts or "--tensor-model-parallel-size 2"
    pretrain(2, text, "run", "--from-pretrained", folders[name], "--lr 0 --train-iters 1", layout, base=SHORT)
    export("run --to out --shard-gigabytes 4e-5")

    ours, theirs = tensors_in("out"), tensors_in(folders[name])
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[key], theirs[key]) for key in ours)
    assert config_in("out")["model_type"] == MODELS[name][0]
    assert torch.equal(load("out")(TOKENS).logits, load(folders[name])(TOKENS).logits)


@pytest.mark.parametrize("name", ["GPT-2", "Mistral", "Mixtral"])
def test_losses_are_those_of_transformers_before_and_after_training(folders, text, name):
    before = evaluate("--from-pretrained", folders[name], "--seq-length 16 --data-path", text)
    assert before["loss"] == pytest.approx(loss_in_transformers(load(folders[name]), text, 16), abs=1e-5)
    assert before["tokens"] == mx.Corpus(text).num_tokens - 1

    flags = ["--from-pretrained", folders[name], "--lr 1e-2 --use-distributed-optimizer"]
    pretrain(2, text, "run", *flags, "--exit-interval 1", base=SHORT)
    assert "Resumed" in pretrain(2, text, "run", *flags, "--pipeline-model-parallel-size 2", base=SHORT)
    export("run --to out")
    after = evaluate("run --data-path", text)
    assert after["loss"] == pytest.approx(loss_in_transformers(load("out"), text, 16), abs=1e-5)
    assert after["loss"] < before["loss"] - 0.01


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_missing_key_means_what_it_means_to_transformers(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    theirs = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    family = FAMILIES[model_type]
    defaults = {name: key.default for name, key in family.keys.items() if key.default not in (REQUIRED, None)}
    defaults |= {name: default for name, (_, default) in family.training.items()}
    assert defaults == {name: theirs[name] for name in defaults}


def test_a_run_from_random_weights_opens_with_its_tokenizer():
    Path("text.jsonl").write_text("\n".join(json.dumps({"text": f"Grüße, {number}\n\x7f"}) for number in range(40)))
    assert command("preprocess --input text.jsonl --output-prefix data --tokenizer bytes --append-eod")[0] == 0
    model = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --make-vocab-size-divisible-by 1"
    pretrain(1, "data_text_document", "run", model, base=SHORT)
    export("run --to out")

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    ids = [*tokenizer("Grüße, 0\n\x7f").input_ids, tokenizer.eos_token_id]
    assert ids == mx.Corpus("data_text_document")[0].tolist()
    assert tokenizer.decode(ids) == "Grüße, 0\n\x7f<eod>"
    assert load("out").config.eos_token_id == 256
    theirs = loss_in_transformers(load("out"), "data_text_document", 16)
    assert evaluate("run --data-path data_text_document")["loss"] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_real_model_has_the_loss_of_transformers(name):
    try:
        original = load(name)
    except OSError as error:
        pytest.skip(f"the hub did not give {name}: {error}")
    Path("text.txt").write_text(json.__doc__[:1200])
    assert command("preprocess --input text.txt --output-prefix data --append-eod --tokenizer", name)[0] == 0
    text = "data_text_document"
    before = evaluate("--from-pretrained", name, "--seq-length 64 --data-path", text)["loss"]
    assert before == pytest.approx(loss_in_transformers(original, text, 64), abs=1e-3)

    pretrain(1, text, "run", "--from-pretrained", name, "--seq-length 64 --global-batch-size 1 --lr 5e-5", base=SHORT)
    export("run --to out")
    after = evaluate("run --data-path", text)["loss"]
    assert after == pytest.approx(loss_in_transformers(load("out"), text, 64), abs=1e-3)
    assert after < before
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(each) for each in ("out", name))
    assert ours(json.__doc__[:1200]) == theirs(json.__doc__[:1200])
    assert ours.chat_template == theirs.chat_template
