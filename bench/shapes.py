"""The tensors and configs of the real models that the benchmark imitates, without their vision towers."""

from dataclasses import dataclass, replace
from typing import ClassVar

Sizes = dict[str, tuple[int, ...]]


def _weights(modules: Sizes) -> Sizes:
    return {f"{name}.weight": size for name, size in modules.items()}


@dataclass(frozen=True)
class Shape:
    """Llama or Qwen3."""

    name: str
    family: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool

    @property
    def period(self) -> int:
        """After how many blocks their kinds repeat."""
        return 1

    def projections(self, layer: int) -> Sizes:
        """[out, in] of each linear layer in a block."""
        return self._attention(self.head_dim) | self._mlp(self.intermediate)

    def adapted_experts(self) -> Sizes:
        """[experts that a token meets, out, in] of each stack of a block that has an adapter."""
        return {}

    def others(self, layer: int) -> Sizes:
        """A block's other tensors, by their whole names."""
        norms = self._norms("input", "post_attention")
        return norms | (self._head_norms(self.head_dim) if self.family == "qwen3" else {})

    def ends(self) -> Sizes:
        """The tensors outside the blocks."""
        modules = {"model.embed_tokens": (self.vocabulary, self.hidden), "model.norm": (self.hidden,)}
        return _weights(modules | ({} if self.tied else {"lm_head": (self.vocabulary, self.hidden)}))

    def mixing_flops(self, layer: int, length: int) -> float:
        """What a block does for one example beside its projections, forward and backward."""
        return self._attention_flops(length, self.head_dim, length)

    def config(self) -> dict[str, object]:
        return {
            "model_type": self.family,
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 8192,
        }

    def fill(self, name: str) -> float:
        """The value of every entry of a vector."""
        return 1

    def tensors(self) -> Sizes:
        blocks = {
            f"model.layers.{layer}.{name}": size
            for layer in range(self.layers)
            for name, size in (_weights(self.projections(layer)) | self.others(layer)).items()
        }
        return blocks | self.ends()

    def targets(self) -> list[str]:
        return sorted(
            {name.rpartition(".")[2] for layer in range(self.layers) for name in self.projections(layer)}
        )

    def toy(self) -> "Shape":
        """Of the same kind, to try the benchmark itself."""
        sizes = {
            "hidden": 128,
            "intermediate": 256,
            "heads": 2,
            "kv_heads": 1,
            "head_dim": 64,
            "vocabulary": 512,
        }
        return replace(
            self, name=f"toy-{self.name}", layers=max(self.period, self.layers // 10), tied=True, **sizes
        )

    def _attention(self, head_dim: int) -> Sizes:
        queries, keys = self.heads * head_dim, self.kv_heads * head_dim
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
        }

    def _mlp(self, width: int) -> Sizes:
        return {
            "mlp.gate_proj": (width, self.hidden),
            "mlp.up_proj": (width, self.hidden),
            "mlp.down_proj": (self.hidden, width),
        }

    def _norms(self, *places: str) -> Sizes:
        return {f"{place}_layernorm.weight": (self.hidden,) for place in places}

    def _head_norms(self, head_dim: int) -> Sizes:
        return {f"self_attn.{side}_norm.weight": (head_dim,) for side in "qk"}

    def _attention_flops(self, length: int, head_dim: int, window: int) -> float:
        pairs = length**2 - max(0, length - window) ** 2
        return 6 * pairs * self.heads * head_dim


@dataclass(frozen=True)
class Qwen35(Shape):
    """Three blocks of Gated DeltaNet, and then one of gated attention."""

    value_heads: int
    key_heads: int = 16
    STATE_SIDE: ClassVar = 128

    @property
    def period(self) -> int:
        return 4

    def projections(self, layer: int) -> Sizes:
        if layer % 4 == 3:
            return super().projections(layer) | {
                "self_attn.q_proj": (2 * self.heads * self.head_dim, self.hidden)
            }
        values = self.value_heads * self.STATE_SIDE
        widths = {"qkv": self._convolved(), "z": values, "b": self.value_heads, "a": self.value_heads}
        inputs: Sizes = {
            f"linear_attn.in_proj_{name}": (width, self.hidden) for name, width in widths.items()
        }
        return inputs | {"linear_attn.out_proj": (self.hidden, values)} | self._mlp(self.intermediate)

    def others(self, layer: int) -> Sizes:
        if layer % 4 == 3:
            return super().others(layer) | self._head_norms(self.head_dim)
        return super().others(layer) | {
            "linear_attn.conv1d.weight": (self._convolved(), 1, 4),
            "linear_attn.A_log": (self.value_heads,),
            "linear_attn.dt_bias": (self.value_heads,),
            "linear_attn.norm.weight": (self.STATE_SIDE,),
        }

    def mixing_flops(self, layer: int, length: int) -> float:
        """A token reads its state twice and writes it once."""
        return (
            super().mixing_flops(layer, length)
            if layer % 4 == 3
            else 18 * length * self.value_heads * self.STATE_SIDE**2
        )

    def config(self) -> dict[str, object]:
        return super().config() | {
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
        }

    def toy(self) -> "Shape":
        return Shape.toy(replace(self, key_heads=1, value_heads=2))

    def fill(self, name: str) -> float:
        """A state then lasts some tens of tokens. Most norms store their gains minus 1."""
        return -3 if name.endswith("A_log") else int(name.endswith("linear_attn.norm.weight"))

    def _convolved(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.STATE_SIDE


@dataclass(frozen=True)
class Gemma4(Shape):
    """Every fifth block has full attention with heads twice as wide. The last ones share keys and values."""

    sharing: int
    PER_LAYER: ClassVar = 256
    WINDOW: ClassVar = 512

    @property
    def period(self) -> int:
        return self.layers

    def projections(self, layer: int) -> Sizes:
        shares = layer >= self.layers - self.sharing
        found = self._attention(self._head_dim(layer)) | self._mlp(self.intermediate * (2 if shares else 1))
        found |= {
            "per_layer_input_gate": (self.PER_LAYER, self.hidden),
            "per_layer_projection": (self.hidden, self.PER_LAYER),
        }
        return {
            name: size for name, size in found.items() if not (shares and name.endswith(("k_proj", "v_proj")))
        }

    def others(self, layer: int) -> Sizes:
        found = self._norms("input", "post_attention", "pre_feedforward", "post_feedforward")
        found |= {"post_per_layer_input_norm.weight": (self.hidden,), "layer_scalar": (1,)}
        return found | self._head_norms(self._head_dim(layer))

    def ends(self) -> Sizes:
        width = self.layers * self.PER_LAYER
        return super().ends() | {
            "model.embed_tokens_per_layer.weight": (self.vocabulary, width),
            "model.per_layer_model_projection.weight": (width, self.hidden),
            "model.per_layer_projection_norm.weight": (self.PER_LAYER,),
        }

    def mixing_flops(self, layer: int, length: int) -> float:
        return self._attention_flops(length, self._head_dim(layer), length if layer % 5 == 4 else self.WINDOW)

    def config(self) -> dict[str, object]:
        return super().config() | {
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * (self.layers // 5),
            "global_head_dim": 2 * self.head_dim,
            "num_kv_shared_layers": self.sharing,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": self.vocabulary,
            "final_logit_softcapping": 30.0,
        }

    def toy(self) -> "Shape":
        return Shape.toy(replace(self, layers=10, sharing=5))

    def fill(self, name: str) -> float:
        """Nothing but these gains scales its scores, which would otherwise make training chaotic."""
        return self.head_dim**-0.5 if name.endswith("k_norm.weight") else 1

    def _head_dim(self, layer: int) -> int:
        return self.head_dim * (2 if layer % 5 == 4 else 1)


@dataclass(frozen=True)
class GptOss(Shape):
    """Every other block slides."""

    experts: int
    mxfp4: bool = False
    adapt_experts: bool = False  # all-linear leaves them frozen
    CHOSEN: ClassVar = 4
    WINDOW: ClassVar = 128

    @property
    def period(self) -> int:
        return 2

    def projections(self, layer: int) -> Sizes:
        return self._attention(self.head_dim)

    def adapted_experts(self) -> Sizes:
        stacks = {f"mlp.experts.{name}_proj": (self.CHOSEN, *size) for name, size in self._expert().items()}
        return stacks if self.adapt_experts else {}

    def others(self, layer: int) -> Sizes:
        found = super().others(layer) | {
            f"{name}.bias": size[:1] for name, size in self.projections(layer).items()
        }
        found |= {
            "self_attn.sinks": (self.heads,),
            "mlp.router.weight": (self.experts, self.hidden),
            "mlp.router.bias": (self.experts,),
        }
        for name, (out, in_) in self._expert().items():
            parts: Sizes = (
                {"_blocks": (out, in_ // 32, 16), "_scales": (out, in_ // 32)}
                if self.mxfp4
                else {"": (in_, out)}
            )
            found |= {
                f"mlp.experts.{name}_proj{part}": (self.experts, *size)
                for part, size in (parts | {"_bias": (out,)}).items()
            }
        return found

    def mixing_flops(self, layer: int, length: int) -> float:
        experts = 4 * length * self.CHOSEN * 3 * self.hidden * self.intermediate
        return experts + self._attention_flops(length, self.head_dim, length if layer % 2 else self.WINDOW)

    def config(self) -> dict[str, object]:
        own = {
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.CHOSEN,
            "max_position_embeddings": 131072,
        }
        return (
            super().config()
            | own
            | ({"quantization_config": {"quant_method": "mxfp4"}} if self.mxfp4 else {})
        )

    def _expert(self) -> Sizes:
        return {"gate_up": (2 * self.intermediate, self.hidden), "down": (self.hidden, self.intermediate)}


SMOLLM2_135M = Shape("smollm2-135m", "llama", 30, 576, 1536, 9, 3, 64, 49152, True)
LLAMA3_8B = Shape("llama3-8b", "llama", 32, 4096, 14336, 32, 8, 128, 128256, False)
QWEN3_8B = Shape("qwen3-8b", "qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False)
QWEN3_600M = Shape("qwen3-0.6b", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True)
QWEN35_800M = Qwen35("qwen3.5-0.8b", "qwen3_5_text", 24, 1024, 3584, 8, 2, 256, 248320, True, 16)
QWEN35_4B = Qwen35("qwen3.5-4b", "qwen3_5_text", 32, 2560, 9216, 16, 4, 256, 248320, True, 32)
GEMMA4_E2B = Gemma4("gemma4-e2b", "gemma4_text", 35, 1536, 6144, 8, 1, 256, 262144, True, 20)
GPT_OSS_20B = GptOss("gpt-oss-20b", "gpt_oss", 24, 2880, 2880, 64, 8, 64, 201088, False, 32)
