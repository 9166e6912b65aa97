"""The options that a job takes from the weights that it begins with: a pretrained model's, or a stock run's."""

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megatron_ext.data.description import GPTDescription, MegatronDescription, Shuffle
from megatron_ext.errors import ConfigError, ResumeError
from megatron_ext.options.fields import options_of
from megatron_ext.plan import Plan
from megatron_ext.recipe.options import PretrainOptions
from megatron_ext.recipe.plan import Past
from megatron_ext.runfolder.architecture import Architecture
from megatron_ext.runfolder.folder import RunFolder
from megatron_ext.runfolder.manifest import DEFAULTS, Manifest, Numerics

if TYPE_CHECKING:
    from megatron_ext.weights.pretrained import Pretrained

_ROPE_FLAGS = ("rotary_base", "use_rope_scaling", "rope_scaling_factor")


@dataclass(frozen=True)
class Earlier:
    """The checkpoint that the job will begin with. What is wrong with it, the Trainer will say.

    Attributes:
        numerics: How its run rounded, if it is ours.
        padded_vocab_size: The rows of its embedding, where the job must follow them.
        has_megatrons_order: Whether the job goes on in that order, unless its flags name one.
        past: What its run has consumed, if the job goes on with that run.
        shuffle: The order of that run's samples.
        defaults: The generation of defaults that the job keeps.
    """

    numerics: Numerics | None = None
    padded_vocab_size: int | None = None
    has_megatrons_order: bool = False
    past: Past | None = None
    shuffle: Shuffle | None = None
    defaults: int = DEFAULTS


@dataclass(frozen=True)
class Inheritance:
    """What one process has found out for all ranks."""

    pretrained: "Pretrained | None"
    earlier: Earlier | None

    @classmethod
    def find(cls, options: PretrainOptions) -> "Inheritance":
        pretrained = None
        if options.from_pretrained is not None:
            from megatron_ext.weights.pretrained import Pretrained  # most jobs are spared the tokenizers

            pretrained = Pretrained.find(options.from_pretrained, options.revision)
        return cls(pretrained, _earlier(options))

    @property
    def past(self) -> Past | None:
        return self.earlier.past if self.earlier else None

    def applied_to(self, options: PretrainOptions) -> PretrainOptions:
        """The options with all that follows from it."""
        values: dict[str, Any] = {}
        if self.pretrained:
            values |= _flags_of(self.pretrained, options, self.earlier)
        if self.earlier and self.earlier.shuffle and options.data.shuffle is None:
            values["shuffle"] = self.earlier.shuffle
        if self.earlier and self.earlier.padded_vocab_size:
            values["make_vocab_size_divisible_by"] = self.earlier.padded_vocab_size
        if self.earlier and self.earlier.has_megatrons_order and "data_order" not in options.given:
            values["data_order"] = "megatron"
        if not values:
            return options
        given = {each.name: value for each, value in options.items() if each.name in options.given}
        return PretrainOptions.from_values(given | values)

    def check_corpora(self, plan: Plan) -> None:
        """Refuse those of another tokenizer than the pretrained model's, before its weights are downloaded."""
        if self.pretrained:
            from megatron_ext.weights.pretrained import check_tokenizer

            check_tokenizer(self.pretrained.origin.tokenizer, plan.corpora())


def _earlier(options: PretrainOptions) -> Earlier | None:
    run = options.trainer
    for path in filter(None, (run.directory, run.load)):
        folder = RunFolder(path)
        if path == run.load and (checkpoint := folder.megatrons_checkpoint()):
            from megatron_ext.weights.stock import StockCheckpoint  # it imports Megatron

            stock = StockCheckpoint.read(checkpoint)
            recorded = RunFolder(checkpoint.parent)
            source = recorded.read_history().plan.sources()[0] if recorded.history_path.exists() else None
            goes_on = not (run.finetune or stock.is_release)
            if goes_on and isinstance(source, GPTDescription):
                return Earlier(None, stock.architecture.vocab_size, shuffle=source.shuffle)
            return Earlier(None, stock.architecture.vocab_size, has_megatrons_order=goes_on)
        checkpoints = [folder.path] if folder.is_one_checkpoint() else folder.checkpoints()
        if path != run.directory and run.load_step and folder.checkpoint(run.load_step) in checkpoints:
            checkpoints = [folder.checkpoint(run.load_step)]
        for checkpoint in checkpoints:
            with suppress(ResumeError):
                manifest = Manifest.read(checkpoint)
                return _after(manifest, goes_on=path == run.directory or not run.finetune)
        if checkpoints:
            return Earlier()
    return None


def _after(manifest: Manifest, goes_on: bool) -> Earlier:
    padded_vocab_size = manifest.model.vocab_size if manifest.taken_over else None
    if not goes_on:
        return Earlier(manifest.numerics, padded_vocab_size)
    plan = manifest.history.plan
    source = plan.sources()[0]
    return Earlier(
        manifest.numerics,
        padded_vocab_size,
        has_megatrons_order=manifest.taken_over and isinstance(source, MegatronDescription),
        past=Past(plan.lengths, manifest.consumed_samples, plan.streamed()),
        shuffle=source.shuffle if isinstance(source, GPTDescription) else None,
        defaults=manifest.defaults,
    )


def _flags_of(pretrained: "Pretrained", options: PretrainOptions, earlier: Earlier | None) -> dict[str, Any]:
    """A flag that contradicts the model is refused. Its dropout and its balancing loss are only defaults."""
    from megatron_ext.weights.configs import training_defaults

    model = pretrained.architecture
    current = {each.name: value for each, value in options.items() if each.name in options.given}
    fixed = _fixed_flags(model)
    if earlier:  # the Trainer knows when a run may change its rope
        fixed = {name: value for name, value in fixed.items() if name not in _ROPE_FLAGS or name not in current}
    for name, value in fixed.items():
        if current.get(name) not in (None, value):
            flag = options_of(PretrainOptions)[name].flag
            given = flag if current[name] is True else f"{flag} {current[name]}"
            has = {True: "needs it", False: "does without"}[value] if isinstance(value, bool) else f"has {value}"
            raise ConfigError(f"{given} contradicts the model {pretrained.origin.name}, which {has}. Leave it out.")
    defaults = training_defaults(pretrained.origin.config) | {"max_position_embeddings": model.max_position_embeddings}
    if (earlier and earlier.defaults < 2) or current.get("moe_router_load_balancing_type") in ("sinkhorn", "none"):
        defaults.pop("moe_aux_loss_coeff", None)
    unset = {name: value for name, value in defaults.items() if current.get(name) is None}
    pinned = {"from_pretrained": pretrained.origin.name, "revision": pretrained.origin.revision}
    return unset | fixed | pinned | {"group_query_attention": True, "mask_vocab_padding": True}


def _fixed_flags(model: Architecture) -> dict[str, Any]:
    """The values of the options that decide the model's function, by their names."""
    same_names = """num_layers hidden_size num_attention_heads num_query_groups kv_channels ffn_hidden_size
        normalization layernorm_epsilon qk_layernorm position_embedding_type num_moe_experts"""
    flags = {name: getattr(model, name) for name in same_names.split()}
    window = (model.further_settings or {}).get("window_size")
    flags |= {
        "vocab_size": model.unpadded_vocab_size,
        "swiglu": model.gated_linear_unit,
        "untie_embeddings_and_output_weights": not model.share_embeddings_and_output_weights,
        "disable_bias_linear": not model.add_bias_linear,
        "use_rope_scaling": bool(model.rotary_scaling),
        "rope_scaling_factor": model.rotary_scaling or None,
        "window_size": f"{window[0]},{window[1]}" if isinstance(window, list) else None,
    }
    if not model.add_bias_linear:
        flags["add_qkv_bias"] = model.add_qkv_bias
    if model.gelu_form:
        flags["no_bias_gelu_fusion"] = model.gelu_form == "erf"
    if model.position_embedding_type == "rope":
        flags |= {"rotary_base": model.rotary_base, "rotary_percent": model.rotary_percent}
    else:
        flags["max_position_embeddings"] = model.max_position_embeddings
    if model.num_moe_experts:
        for name in ("moe_ffn_hidden_size", "moe_router_topk", "moe_router_pre_softmax"):
            flags[name] = getattr(model, name)
    return flags
