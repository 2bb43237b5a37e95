"""What a family is written with: the blocks that add its tensors, and its rules for their training names."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Parameter, Recipe, TrainingNames
from snapshot.core.specs import Fused, ParameterSpec, fused_gate_up, fused_qkv, padded_vocabulary, rank_shape
from snapshot.core.validation import checked
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS_IN_MODEL, MAX_LAYERS, Config, is_torch_format
from snapshot.engines.fastdeploy.predictor.options import Options, is_on, moe_backend
from snapshot.engines.fastdeploy.predictor.quantization import choose_scheme

Names = dict[str, TrainingNames]
Captured = Mapping[str, Parameter]


class Loader(NamedTuple):
    """The checkpoint names that a family's `load_weights` takes. It skips all others silently."""

    text_root: str = r"model\."  # a pattern for what stands before `layers`, `embed_tokens` and `norm`
    tower_root: str = ""  # and for what may stand before a tower's own name
    fused_experts: bool = False  # it takes an expert's gate and up as one tensor
    stacked_experts: bool = False  # it takes `experts.gate_up_proj` and `experts.down_proj`, as [experts, in, out]
    paddle_text_root: str = ""  # replaces `text_root` when the config marks a Paddle checkpoint
    copies_tied_head: bool = True  # with tied embeddings, it fills the head from the embedding


class Family(NamedTuple):
    build: Callable[[Layout], None]  # adds every tensor and every mapping rule to the layout
    has_baseline: bool = False  # the tests compare its names with a baseline that FastDeploy recorded
    wint4_experts_only: bool = False  # the setting wint4 leaves its linears wint8
    aliases: tuple[tuple[str, str], ...] = ()  # how two keys of one tensor end: the unmapped one, then the mapped one
    draft_modules: tuple[str, ...] = ()  # the modules of its draft layer for speculative decoding, if it builds one
    spellings: tuple[tuple[str, str], ...] = ()  # a field that FastDeploy needs, and what transformers saves instead
    loader: Loader = Loader()
    run_fields: tuple[str, ...] = ()  # config fields that change no shape, but that its constructors read
    first_moe_layer: str = "moe_layer_start_index"  # the config field from whose layer on MoE is sequence-parallel
    whole_shared_experts: bool = False  # sequence-parallel MoE leaves its shared experts whole, as well as o_proj


class Layout:
    """One model, as its family describes it. Each block adds its tensors under a prefix."""

    def __init__(self, recipe: Recipe, family: Family, captured: Captured | None = None) -> None:
        self.family = family
        self.captured = captured or {}  # of the manifest to describe, which may be of an older FastDeploy
        self.specs: dict[str, ParameterSpec] = {}
        self.rules: Names = {}  # FastDeploy writes them without looking at the tensors, so a key may have none
        self.older_keys: dict[str, str] = {}  # what an older FastDeploy calls a key -> the key
        self.layer_names: dict[str, str] = {}  # a part of a key -> what stands for it in FastDeploy's name of the layer
        self.notes: list[str] = []
        self.config = config = Config.of_model(recipe.config)
        self.options = options = checked(dict(recipe.settings), Options, "settings")
        self.size = options.tensor_parallel_size
        self.expert_parallel_size = recipe.ranks if options.enable_expert_parallel else 1
        self.replicas = recipe.replicas
        self._float32_routers = options.moe_gate_fp32 or is_on(recipe.environment, "FD_ENABLE_RL")
        self.hidden = config.integer("hidden_size")
        self.layers = _layer_count(config)
        # Torch-format matrices are created as [out, in], and only the v1 loader turns them back.
        forced = is_on(recipe.environment, "FD_FOR_TORCH_MODEL_FORMAT")
        old_loader = options.load_choices == "default" or moe_backend(recipe.environment) == "marlin"
        self._out_in = old_loader and (forced or is_torch_format(config))
        self._scheme = choose_scheme(config, options.quantization, family.wint4_experts_only, self.notes)
        family.build(self)

    def described(self) -> dict[str, ParameterSpec]:
        """The specs, under the keys of older FastDeploy releases too."""
        return self.specs | {older: self.specs[key] for older, key in self.older_keys.items()}

    def mapping(self) -> Names:
        """FastDeploy maps every key without a rule to itself, except scales and aliases."""
        unmapped = tuple(alias for alias, _ in self.family.aliases)
        return {key: key for key in self.specs if "_scale" not in key and not key.endswith(unmapped)} | self.rules

    def add(self, key: str, spec: ParameterSpec) -> None:
        """A tensor that is stored as it is described."""
        self.specs[key] = spec if spec.dtype else replace(spec, dtype=self.options.dtype)

    def add_matrix(self, key: str, spec: ParameterSpec) -> None:
        """A weight of FastDeploy's own linear or expert layers, which the format and the quantization act on."""
        spec = replace(spec, dtype=spec.dtype or self.options.dtype, transposed=self._out_in)
        name = key
        for part, spelled in self.layer_names.items():
            name = name.replace(part, spelled)
        method = self._scheme.method_for(name.split(".")[:-1], spec)
        self.specs.update(self._scheme.store(key, spec, method) if method else {key: spec})

    def add_sequence_parallel(self, key: str, spec: ParameterSpec, *, applies: bool = True) -> None:
        """A matrix that is split as `spec` says, unless sequence-parallel MoE keeps it whole on each rank.

        FastDeploy's version and the device have a say in that too, so a captured shape outweighs the settings.
        """
        if self.expert_parallel_size > 1 and self.size > 1:
            self.add_matrix(key, replace(spec, split_axis=None))
            if key in self.captured and (shape := self.captured[key].shape):
                if math.prod(shape) == math.prod(rank_shape(self.specs[key], self.size)):
                    return
            elif applies and self.options.sequence_parallel_moe:
                layer = int(key.partition(".layers.")[2].partition(".")[0])
                if layer >= self.config.integer(self.family.first_moe_layer, 0, least=0):
                    return
        self.add_matrix(key, spec)

    def decoder(self, root: str) -> Iterator[tuple[int, str]]:
        """Add what surrounds the layers, and give each layer's index and prefix."""
        vocabulary = self.config.integer("vocab_size")
        padded = padded_vocabulary(vocabulary)
        embedding = ParameterSpec("embedding", (vocabulary, self.hidden), split_axis=0, padded_to=padded)
        self.add(f"{root}.embed_tokens.embeddings.weight", embedding)
        self.rules[f"{root}.embed_tokens.embeddings.weight"] = f"{root}.embed_tokens.weight"
        for index in range(self.layers):
            yield index, f"{root}.layers.{index}"
        self.norm(f"{root}.norm")
        # Tying copies the embedding while a checkpoint loads, so a tied head is still a tensor of its own.
        head = ParameterSpec(
            "head",
            (self.hidden, vocabulary),
            split_axis=1,
            padded_to=padded if vocabulary % self.size else None,
            dtype="float32" if self.config.flag("lm_head_fp32", self.options.lm_head_fp32) else None,
        )
        self.add("lm_head.linear.weight", head)
        self.rules["lm_head.linear.weight"] = "lm_head.weight"

    def norm(self, prefix: str, width: int | None = None) -> None:
        self.add(f"{prefix}.weight", ParameterSpec("plain", (width or self.hidden,)))

    def attention(self, layer: str, *, bias: bool = False, qk_norm: bool = False, square: bool = False) -> None:
        """A layer's attention and its two norms. A `square` output projection ignores `head_dim`, as Qwen2's does."""
        config, hidden = self.config, self.hidden
        heads = config.integer("num_attention_heads")
        kv_heads, head_dim = config.integer("num_key_value_heads"), config.integer("head_dim", hidden // heads or None)
        qkv, width = fused_qkv(heads, kv_heads, head_dim), (heads + 2 * kv_heads) * head_dim
        self.add_matrix(
            f"{layer}.self_attn.qkv_proj.weight", ParameterSpec("linear", (hidden, width), split_axis=1, fused=qkv)
        )
        if bias:
            self.add(f"{layer}.self_attn.qkv_proj.bias", ParameterSpec("plain", (width,), split_axis=0, fused=qkv))
        inputs = hidden if square else heads * head_dim
        self.add_sequence_parallel(
            f"{layer}.self_attn.o_proj.weight", ParameterSpec("linear", (inputs, hidden), split_axis=0)
        )
        if qk_norm:
            for name in ("q_norm", "k_norm"):
                self.norm(f"{layer}.self_attn.qk_norm.{name}", head_dim)
                self.older_keys[f"{layer}.self_attn.{name}.weight"] = f"{layer}.self_attn.qk_norm.{name}.weight"
        self.norm(f"{layer}.input_layernorm")
        self.norm(f"{layer}.post_attention_layernorm")

    def mlp(self, prefix: str) -> None:
        for key, spec in self._mlp_specs(prefix, self.config.integer("intermediate_size")).items():
            self.add_matrix(key, spec)

    def shared_experts(self, prefix: str, count: int, width: int) -> None:
        if count:
            for key, spec in self._mlp_specs(f"{prefix}.shared_experts", count * width).items():
                self.add_sequence_parallel(key, spec, applies=self.family.whole_shared_experts)

    def _mlp_specs(self, prefix: str, width: int) -> dict[str, ParameterSpec]:
        return {
            f"{prefix}.up_gate_proj.weight": ParameterSpec(
                "linear", (self.hidden, 2 * width), split_axis=1, fused=fused_gate_up(width)
            ),
            f"{prefix}.down_proj.weight": ParameterSpec("linear", (width, self.hidden), split_axis=0),
        }

    def router(self, count: int, *, always_float32: bool = False) -> ParameterSpec:
        return ParameterSpec(
            "router", (self.hidden, count), dtype="float32" if always_float32 or self._float32_routers else None
        )

    def routed_experts(self, prefix: str, count: int, width: int) -> None:
        """Two stacks. Expert parallelism gives each rank whole experts; otherwise each rank has a slice of all."""
        hidden, groups = self.hidden, self.expert_parallel_size
        for name, shape, axis, fused in (
            ("up_gate_proj", (hidden, 2 * width), 1, fused_gate_up(width)),
            ("down_proj", (width, hidden), 0, None),
        ):
            split = axis if groups == 1 else None
            spec = ParameterSpec("linear", shape, split, fused, experts=count, expert_parallel_size=groups)
            self.add_matrix(f"{prefix}.experts.{name}_weight", spec)

    def correction_bias(self, key: str, count: int, rows: int = 1, same_as: str | None = None) -> None:
        self.add(key, ParameterSpec("plain", (rows, count), dtype="float32", same_as=same_as))

    def map_unchanged(self, prefix: str, *suffixes: str) -> None:
        self.rules |= {f"{prefix}.{suffix}": f"{prefix}.{suffix}" for suffix in suffixes}

    def map_experts(self, stacks: str, trainer: str, ids: Sequence[int]) -> None:
        """Map the two stacks under `stacks`, each to the names of the experts `ids` under `trainer`."""
        if ids:
            for name in ("up_gate_proj", "down_proj"):
                names = tuple(f"{trainer}.experts.{expert}.{name}.weight" for expert in ids)
                self.rules[f"{stacks}.experts.{name}_weight"] = names

    def map_moe(self, mlp: str, experts: int, *, moe_statics: bool = False) -> None:
        """Map a layer's router and every expert, under expert parallelism too."""
        limit_experts(self.layers, experts)
        self.map_unchanged(mlp, "gate.weight")
        self.map_experts(mlp, mlp, range(experts))
        if moe_statics:
            self.rules[f"{mlp}.experts.gate_correction_bias"] = f"{mlp}.moe_statics.e_score_correction_bias"


class Tower:
    """Adds a vision tower under one root attribute. Paddle's own layers are always [in, out], and never quantized."""

    def __init__(self, layout: Layout, root: str) -> None:
        self.config = layout.config.section("vision_config")
        self._layout = layout
        self._root = root
        # Paddle's parallel layers are split over fleet's group, which is every rank. At size 1 they are not used.
        self._replicas = layout.replicas if layout.size > 1 else 1
        if layout.options.dtype != "bfloat16":
            layout.notes.append(
                f"The vision dtype, {layout.options.dtype}, is unconfirmed: FastDeploy asks Paddle for a cast to "
                "bfloat16, which leaves lazy tensors as they are on the CPU."
            )

    def tensor(self, name: str, *shape: int) -> None:
        self._add(name, ParameterSpec("plain", shape))

    def rms_norm(self, name: str, width: int) -> None:
        self.tensor(f"{name}.weight", width)

    def layer_norm(self, name: str, width: int) -> None:
        self.tensor(f"{name}.weight", width)
        self.tensor(f"{name}.bias", width)

    def linear(self, name: str, inputs: int, outputs: int, *, bias: bool = True) -> None:
        self._add(f"{name}.weight", ParameterSpec("linear", (inputs, outputs)))
        if bias:
            self.tensor(f"{name}.bias", outputs)

    def column(self, name: str, inputs: int, outputs: int, fused: Fused | None = None) -> None:
        self._add(f"{name}.weight", ParameterSpec("linear", (inputs, outputs), 1, fused, split_replicas=self._replicas))
        self._add(f"{name}.bias", ParameterSpec("plain", (outputs,), 0, fused, split_replicas=self._replicas))

    def row(self, name: str, inputs: int, outputs: int) -> None:
        self._add(f"{name}.weight", ParameterSpec("linear", (inputs, outputs), 0, split_replicas=self._replicas))
        self.tensor(f"{name}.bias", outputs)

    def fused_mlp(self, name: str, width: int, inner: int) -> None:
        """FastDeploy's own linears, as in a language model, but with biases. Every rank adds the second one."""
        fused = fused_gate_up(inner)
        up_gate = ParameterSpec("linear", (width, 2 * inner), split_axis=1, fused=fused, tower=True)
        self._layout.add_matrix(f"{self._root}.{name}.up_gate_proj.weight", up_gate)
        self._add(f"{name}.up_gate_proj.bias", ParameterSpec("plain", (2 * inner,), split_axis=0, fused=fused))
        down = ParameterSpec("linear", (inner, width), split_axis=0, tower=True)
        self._layout.add_matrix(f"{self._root}.{name}.down_proj.weight", down)
        self._add(f"{name}.down_proj.bias", ParameterSpec("plain", (width,), divided=True))

    def blocks(self, width: int, norm: Callable[[str, int], None]) -> Iterator[str]:
        """Add each block's norms and attention, and give the prefix of its MLP."""
        heads = self.config.integer("num_heads")
        if width % heads:
            raise self.config.wrong("num_heads", f"a divisor of the tower's width, {width}")
        for index in range(self.config.integer("depth", most=MAX_LAYERS)):
            block = f"blocks.{index}"
            norm(f"{block}.norm1", width)
            norm(f"{block}.norm2", width)
            self.column(f"{block}.attn.qkv", width, 3 * width, fused_qkv(heads, heads, width // heads))
            self.row(f"{block}.attn.proj", width, width)
            yield f"{block}.mlp"

    def _add(self, name: str, spec: ParameterSpec) -> None:
        self._layout.add(f"{self._root}.{name}", replace(spec, tower=True))


def limit_experts(layers: int, experts: int) -> None:
    if layers * experts > MAX_EXPERTS_IN_MODEL:
        raise SnapshotError(
            f"config.json: {layers:,} layers of {experts:,} experts exceed the limit of {MAX_EXPERTS_IN_MODEL:,} "
            "experts in one model"
        )


def _layer_count(config: Config) -> int:
    layers = config.integer("num_hidden_layers", most=MAX_LAYERS)
    tail = config.get("remove_tail_layer")
    if tail is None or isinstance(tail, bool):
        removed = int(bool(tail))
    else:
        removed = config.integer("remove_tail_layer", least=0)
    if removed >= layers:
        raise config.error("remove_tail_layer", f"leaves none of the {layers} layers")
    return layers - removed


def loads_torch_layout(recipe: Recipe) -> bool:
    """True when FastDeploy's loader takes a checkpoint's matrices to be [out, in], as Hugging Face has them."""
    return is_on(recipe.environment, "FD_FOR_TORCH_MODEL_FORMAT") or is_torch_format(Config.of_model(recipe.config))
