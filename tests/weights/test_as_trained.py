"""An export is the model that was trained: its function, tokenizer, template and stop tokens. It is finite."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from megatron_ext.weights import configs
from tests.helpers import TINY, column, command, files_in, pretrain
from tests.job.test_defaults import stored, with_old_defaults
from tests.preprocess import folders
from tests.preprocess.test_chat import turns
from tests.preprocess.test_chat_templates import IDS, PLAIN, call, calling, tokenizer
from tests.train.support import train
from tests.weights.support import LLAMA, SHORT, config_in, export, tensors_in

BASE = f"{TINY} --num-layers 1 --global-batch-size 4 --train-iters 2 --eval-iters 0 --split 100,0,0"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "vocab_size": 280}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def base_model(transformers, model_type="llama", folder="base", save=None, **settings):
    """Random weights, and a tokenizer without a chat template."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings, bos_token_id=257, eos_token_id=257)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder, **save or {})
    for path in Path(tokenizer(None, eos=folders.END, name=f"{folder}-tokenizer")).iterdir():
        shutil.copy(path, folder)
    return folder


def chats(template, name, *flags, records=None):
    Path("mine.jinja").write_text(template)
    records = records or [{"messages": turns(*each)} for each in [("sky?", "blue"), ("grass?", "green")] * 20]
    Path("in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    job = f"preprocess --chat --chat-template mine.jinja --input in.jsonl --workers 1 --output-prefix {name}"
    status, output = command(job, *flags)
    assert status == 0, output
    return f"{name}_messages_document"


def text(name, tokenizer_name, content="In 2024 the tide was high. " * 20):
    Path("text.txt").write_text(content)
    return mx.build_corpus("text.txt", name, tokenizer=tokenizer_name, append_eod=True, workers=1)[0].prefix


def test_a_base_model_that_is_tuned_on_chats_answers_and_stops_by_itself(transformers):
    data = chats(PLAIN, "chats", "--tokenizer", base_model(transformers))
    pretrain(1, data, "run", "--from-pretrained base --lr 1e-2 --train-iters 60 --split 100,0,0", base=SHORT)
    export("run --to out")
    shutil.rmtree("base")
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    prompt = theirs.apply_chat_template(turns("grass?"), add_generation_prompt=True, return_tensors="pt")
    output = transformers.AutoModelForCausalLM.from_pretrained("out").generate(**prompt, max_new_tokens=30)
    assert theirs.decode(output[0]) == "<ask>grass?<say>green<over>"


def test_the_template_and_all_stop_tokens_outlast_a_later_stage_on_plain_text():
    template = PLAIN.replace("{% endfor %}<over>", "{% endfor %}{{ '<pause>' if m.tool_calls else eos_token }}")
    records = [{"messages": turns("q", "a")}, {"messages": [*turns("q"), calling(call({}))]}] * 9
    data = chats(template, "chats", "--eod-token 0 --append-eod --tokenizer", tokenizer("the other"), records=records)
    base = f"{BASE} {LLAMA} --vocab-size 280"
    pretrain(1, data, "run", base=base)
    pretrain(1, text("text", "t"), "later", "--load run --finetune", base=base)
    for run in ("run", "later"):
        export(run, "--to", f"{run}-out")
        assert Path(f"{run}-out/chat_template.jinja").read_text() == template
        generation = json.loads(Path(f"{run}-out/generation_config.json").read_text())
        assert (
            generation["eos_token_id"] == config_in(f"{run}-out")["eos_token_id"] == [0, IDS["<over>"], IDS["<pause>"]]
        )


def test_of_several_templates_the_user_must_choose():
    first = chats(PLAIN, "first", "--tokenizer", tokenizer(None))
    second = chats(PLAIN.replace("<over>", "<pause>"), "second", "--tokenizer t")
    pretrain(1, None, "run", "--vocab-size 280 --data-path", first, second, LLAMA, base=BASE)
    status, output = command("export run --to out")
    assert status == 2 and "several templates" in output
    export("run --to out --chat-template mine.jinja")
    assert "<pause>" in Path("out/chat_template.jinja").read_text()


def test_a_model_with_qkv_biases_keeps_its_tokenizer_and_comes_back(transformers):
    main = folders.tokenizer_json(vocabulary=folders.VOCABULARY | {"20": 258})
    main["model"]["merges"].append(["2", "0"])
    data = text("text", folders.write_folder({"tokenizer.json": main}, "gpt2"))
    pretrain(1, data, "run", LLAMA, "--add-qkv-bias --vocab-size 259 --mask-vocab-padding", base=BASE)
    export("run --to out")
    ids = transformers.AutoTokenizer.from_pretrained("out")(Path("text.txt").read_text())["input_ids"]
    assert 258 in ids and ids == mx.Corpus(data)[0][:-1].tolist()
    assert_same_logits(transformers, "out", ours=lambda world: mx.load_model(world, "run"))
    pretrain(1, data, "back", "--from-pretrained out --lr 0 --split 100,0,0", base=SHORT)
    export("back --to again")
    assert all(torch.equal(each, tensors_in("again")[name]) for name, each in tensors_in("out").items())


def assert_same_logits(transformers, folder, ours=None):
    tokens = torch.arange(16)[None] * 7

    def run():
        world = mx.initialize(mx.Layout())
        (model,) = ours(world) if ours else mx.from_pretrained(world, folder, forward_only=True)
        return model.eval()(tokens, torch.arange(16)[None], None).detach()

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()(tokens).logits.detach()
    assert (run_on_ranks(run, 1)[0][..., : theirs.shape[-1]] - theirs).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("model_type", "settings", "edits"),
    [
        ("mistral", {"sliding_window": 3, "head_dim": 8}, {"layer_types": ["full_attention"] * 2}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 2.5}}, {}),
        ("mixtral", {"num_local_experts": 4, "save": {"save_original_format": False}}, {}),
        ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "save": {"save_original_format": False}}, {}),
    ],
)
def test_unusual_models_compute_the_function_of_transformers(transformers, corpus, model_type, settings, edits):
    base_model(transformers, model_type, initializer_range=0.1, **settings)
    Path("base/config.json").write_text(json.dumps(config_in("base") | edits))
    assert_same_logits(transformers, "base")
    pretrain(1, corpus, "run", "--from-pretrained base --lr 0", base=SHORT)
    export("run --to out")
    assert_same_logits(transformers, "out", ours=lambda world: mx.from_pretrained(world, "base", forward_only=True))


def test_a_model_that_attends_both_ways_is_refused():
    with pytest.raises(mx.ConfigError, match="is_causal=False"):
        configs.read({"model_type": "llama", **SIZES, "is_causal": False})


def test_a_pretrained_moe_is_balanced_as_in_transformers_unless_its_run_began_without(transformers, corpus):
    base_model(transformers, "mixtral", num_local_experts=4, num_hidden_layers=1, router_aux_loss_coef=0.5)
    flags = "--from-pretrained base --global-batch-size 1 --shuffle none --split 100,0,0 --train-iters 3"
    pretrain(1, corpus, "run", flags, "--exit-interval 1", base=SHORT)
    tokens = torch.from_numpy(mx.GPTDataset(mx.Corpus(corpus), 16, shuffle="none")[0]["tokens"])[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained("base")(tokens, output_router_logits=True).aux_loss
    ours = stored()["moe-aux-loss-coeff"] * column("run", "metrics")[0]["load_balancing_loss"]
    assert ours == pytest.approx(0.5 * theirs.item(), rel=1e-5)
    with_old_defaults("run")
    pretrain(1, corpus, "run", flags, base=SHORT)
    assert len(column("run")) == 3 and len(column("run", "metrics")) == 1


def test_a_pretrained_model_takes_a_longer_context_with_another_rope_base(transformers, corpus):
    flags = f"--from-pretrained {base_model(transformers)}"
    pretrain(1, corpus, "run", flags, base=SHORT)
    for steps in (3, 4):
        pretrain(1, corpus, "run", flags, "--seq-length 32 --rotary-base 50000 --train-iters", steps, base=SHORT)
    export("run --to out")
    assert config_in("out")["rope_theta"] == 50000
    with pytest.raises(mx.ResumeError, match="rotary_base"):
        pretrain(1, corpus, "run", flags, "--seq-length 32 --rotary-base 7 --train-iters 5", base=SHORT)


def test_a_token_that_is_added_for_a_spare_row_is_trained_and_exported(transformers):
    larger = transformers.AutoTokenizer.from_pretrained(base_model(transformers))
    larger.add_tokens(["<tide>"])
    larger.save_pretrained("larger")
    old, new = text("old", "base"), text("new", "larger", "the <tide> " * 30)
    pretrain(1, None, "run", "--from-pretrained base --split 100,0,0 --data-path", old, new, base=SHORT)
    export("run --to out")
    assert transformers.AutoTokenizer.from_pretrained("out")("<tide>")["input_ids"] == [max(IDS.values()) + 1]


@pytest.mark.hub
def test_offline_a_cache_needs_no_merges_beside_a_tokenizer_json(monkeypatch):
    from huggingface_hub import snapshot_download

    from tests.helpers import process

    try:
        snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "token*", "gen*"], cache_dir="cache")
    except OSError:
        pytest.skip("the hub is out of reach")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "cache"}
    flags = "--seq-length 16 --global-batch-size 1 --train-iters 1 --mock-data"
    done = process("plan --from-pretrained openai-community/gpt2", flags, env=offline)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def diverged(corpus):
    def ruin(trainer, step):
        if step == 5:
            next(trainer.model[0].parameters()).data[0, 0] = float("nan")
            trainer.request_stop()

    train(corpus, 9, save_interval=2, after_step=ruin)


@pytest.mark.parametrize("flags", ["", "--average 2", "--format megatron"])
def test_a_checkpoint_with_nan_is_not_exported(diverged, flags):
    status, output = command("export run --to out", flags)
    assert status == 2 and "last healthy one is" in output and "step_00000004" in output and not Path("out").exists()


def test_nor_fine_tuned(diverged, corpus):
    with pytest.raises(mx.ResumeError, match="step_00000005 has diverged.*step_00000004"):
        train(corpus, directory="tuned", load="run", finetune=True)


def test_an_export_shares_no_file_with_the_run_and_lies_outside_its_checkpoints(corpus):
    pretrain(1, corpus, "run", base=BASE)
    before = files_in("run")
    export("run --to back --format megatron")
    for path in Path("back").rglob("*.distcp"):
        path.write_bytes(b"a stock script saves here")
    for inside in ("run/checkpoints/hf", "run/checkpoints/step_00000002/hf"):
        assert command("export run --to", inside)[0] == 2
    assert files_in("run") == before


def test_an_average_leaves_out_the_checkpoint_that_roll_backs_add(corpus):
    pretrain(1, corpus, "run", "--rollback-on-spike --save-interval 4 --train-iters 8", base=BASE)
    status, output = command("export run --to out --average 3")
    assert status == 2 and "3 checkpoints are asked for" in output
    assert "step_00000004 to step_00000008" in export("run --to out --average 2")


def test_a_checkpoint_with_weights_that_the_model_lacks_is_not_evaluated(corpus):
    def run():
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

        from tests.mcore.oracle import MODEL

        world = mx.initialize(mx.Layout())
        (bare,) = mx.build_gpt(world, **MODEL, forward_only=True)
        bare.adapter = torch.nn.Linear(2, 2)
        model = [DistributedDataParallel(bare.config, DistributedDataParallelConfig(), bare)]
        plan = mx.Plan(mx.GPTDataset(mx.Corpus(corpus), 16), mx.BatchSchedule.constant(1), "1 steps")
        list(mx.Trainer(world, plan, model, mx.build_optimizer(model, lr=0.1), directory="run", num_workers=0).run())
        return command("evaluate run --data-path", corpus)

    status, output = run_on_ranks(run, 1)[0]
    assert status == 2 and "holds adapter.bias, for which the model has no place" in output
