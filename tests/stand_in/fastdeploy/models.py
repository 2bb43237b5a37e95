"""The RL classes: Qwen2, GLM-4.5, and the experts of ERNIE-VL, whose mapping depends on `trainer_degree`."""

from paddle import nn

from fastdeploy import ERA, faults
from fastdeploy.layers import column, embedding, experts, holder, norm, parameter, row


class Decoder(nn.Layer):
    root = "model"

    def __init__(self, fd_config):
        super().__init__()
        self.config, self.parallel = fd_config.model_config, fd_config.parallel_config
        self.infer_to_train_mapping = {}
        self._mappings_built = False
        hidden, vocabulary = self.config.hidden_size, self.config.vocab_size
        body = holder(
            embed_tokens=embedding(vocabulary, hidden),
            layers=nn.LayerList([self.block(index) for index in range(self.config.num_hidden_layers)]),
            norm=norm(hidden * (2 if faults.planted("reshape", "build") else 1)),
        )
        self.add_sublayer(self.root, body)
        self.lm_head = holder(linear=column(hidden, vocabulary))
        if faults.planted("extra-key", "build"):
            self.extra = norm(hidden)

    def block(self, index):
        hidden, heads, quantization = self.config.hidden_size, self.config.num_attention_heads, self.config.quantization
        kv_heads = max(self.config.num_key_value_heads, self.parallel.tensor_parallel_size)
        head_dim = getattr(self.config, "head_dim", hidden // heads)
        attention = holder(
            qkv_proj=column(hidden, (heads + 2 * kv_heads) * head_dim, bias=True, quantization=quantization),
            o_proj=row(heads * head_dim, hidden, quantization=quantization),
        )
        norms = {"input_layernorm": norm(hidden), "post_attention_layernorm": norm(hidden)}
        return holder(self_attn=attention, mlp=self.mlp(index), **norms)

    def mlp(self, index):
        return self.dense(self.config.intermediate_size)

    def dense(self, width):
        hidden, quantization = self.config.hidden_size, self.config.quantization
        return holder(
            up_gate_proj=column(hidden, 2 * width, quantization=quantization),
            down_proj=row(width, hidden, quantization=quantization),
        )

    def get_name_mappings_to_training(self, trainer_degree=None):
        """The first answer is kept, and handed out itself."""
        table = self.infer_to_train_mapping
        if faults.planted("unstable", "mapping") and self._mappings_built:
            table["lm_head.linear.weight"] += ".again"
        if not self._mappings_built:
            self._mappings_built = True
            table[f"{self.root}.embed_tokens.embeddings.weight"] = f"{self.root}.embed_tokens.weight"
            table["lm_head.linear.weight"] = "lm_head.weight"
            for index in range(self.config.num_hidden_layers):
                table.update(self.renamed(index, f"{self.root}.layers.{index}.mlp", trainer_degree))
            for key in self.state_dict() if ERA != "old" else ():
                if "_scale" not in key and not key.endswith(".experts.gate_correction_bias"):
                    table.setdefault(key, key)
        return table


def expert_lists(stack, mlp, ids):
    return {
        f"{stack}.{name}_weight": [f"{mlp}.experts.{expert}.{name}.weight" for expert in ids]
        for name in ("up_gate_proj", "down_proj")
    }


class Qwen2(Decoder):
    root = "qwen2"

    def renamed(self, index, mlp, trainer_degree):
        return {f"{mlp}.up_gate_proj.weight": f"{mlp}.gate_up_fused_proj.weight"}


class Glm(Decoder):
    def mlp(self, index):
        if index < self.config.first_k_dense_replace:
            return super().mlp(index)
        count, hidden, width = self.config.n_routed_experts, self.config.hidden_size, self.config.moe_intermediate_size
        bias = parameter(1, count, dtype="float32")
        routed = experts(count, hidden, width, self.parallel)
        routed.gate_correction_bias = bias
        gate = holder(weight=parameter(hidden, count, dtype="float32"), e_score_correction_bias=bias)
        return holder(gate=gate, experts=routed, shared_experts=self.dense(width * self.config.n_shared_experts))

    def renamed(self, index, mlp, trainer_degree):
        if index < self.config.first_k_dense_replace:
            return {}
        return expert_lists(f"{mlp}.experts", mlp, range(self.config.n_routed_experts))


class ErnieVL(Decoder):
    root = "ernie"
    stacks = ("text_fused_moe", "image_fused_moe")

    def mlp(self, index):
        sizes = zip(self.stacks, self.config.moe_num_experts, self.config.moe_intermediate_size, strict=True)
        hidden = self.config.hidden_size
        return holder(**{name: holder(experts=experts(n, hidden, width, self.parallel)) for name, n, width in sizes})

    def renamed(self, index, mlp, trainer_degree):
        run = self.config.moe_num_experts[0] // (trainer_degree or self.parallel.tensor_parallel_size)
        lists = {}
        for turn, name in enumerate(self.stacks):
            ids = [expert for expert in range(sum(self.config.moe_num_experts)) if expert // run % 2 == turn]
            lists |= expert_lists(f"{mlp}.{name}.experts", mlp, ids)
        return lists


CLASSES = {"Qwen2ForCausalLM": Qwen2, "Glm4MoeForCausalLM": Glm, "Ernie4_5_VLMoeForConditionalGeneration": ErnieVL}
