"""Model folders in MXFP4, int4 and NVFP4. transformers and compressed-tensors decode them."""

from dataclasses import dataclass

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from harness.models import read_config, read_tensors
from harness.quantised import is_projection, save_model


class Mxfp4:
    """gpt-oss's experts."""

    suffix = "_blocks"

    def config(self, ignored):
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

    def holds(self, name, tensor):
        return tensor.ndim == 3

    def encode(self, name, weight):
        groups = weight.float().mT.unflatten(-1, (-1, 32))
        exponents = groups.abs().amax(-1).log2().floor() - 2
        scaled = groups / exponents.exp2()[..., None]
        codes = torch.bucketize(scaled.abs(), torch.tensor(FP4_VALUES[:8]).unfold(0, 2, 1).mean(1)) + 8 * (
            scaled < 0
        )
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        return {name + "_blocks": packed.byte(), name + "_scales": (exponents + 127).byte()}

    def decode(self, name, tensors):
        parts = tensors.pop(name + "_blocks"), tensors.pop(name + "_scales")
        return convert_moe_packed_tensors(*parts, dtype=torch.float32)


@dataclass(frozen=True)
class Compressed:
    """A format of compressed-tensors, for the weights whose rows are whole groups and that match `only`."""

    format: str
    weights: dict
    only: str = ""
    suffix = "_packed"

    def config(self, ignored):
        return {
            "quant_method": "compressed-tensors",
            "format": self.format,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": self.weights}},
            "ignore": ignored,
        }

    def holds(self, name, tensor):
        return (
            self.only in name
            and tensor.ndim == 2
            and tensor.shape[1] % self.weights.get("group_size", 8) == 0
        )

    def _convert(self, direction, state):
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**self.weights))
        return getattr(BaseCompressor.get_value_from_registry(self.format), direction)(state, scheme)

    def encode(self, name, weight):
        groups = weight.unflatten(1, (-1, self.weights.get("group_size", weight.shape[1])))
        state = {"weight": weight}
        if self.weights["type"] == "float":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state["weight_scale"], _ = calculate_qparams(
            groups.amin(-1),
            groups.amax(-1),
            QuantizationArgs(**self.weights),
            state.get("weight_global_scale"),
        )
        return {
            name.removesuffix("weight") + key: value
            for key, value in self._convert("compress", state).items()
        }

    def decode(self, name, tensors):
        """int4 in fp32, and NVFP4 in bf16, which is the only type that compressed-tensors gives it in."""
        state = {
            key.rpartition(".")[2]: tensors.pop(key) for key in list(tensors) if key.startswith(name + "_")
        }
        state["weight_scale"] = state["weight_scale"].float()
        return self._convert("decompress", state)["weight"]


_INT4 = {"type": "int", "num_bits": 4, "symmetric": True}
_FP4 = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "tensor_group", "group_size": 16}
NVFP4 = Compressed("nvfp4-pack-quantized", _FP4 | {"scale_dtype": "torch.float8_e4m3fn"})


def exact_nvfp4(packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    return torch.tensor(FP4_VALUES)[codes] * scales.repeat_interleave(16, 1)


class ModelOpt:
    """The same codes under other names, and the reciprocal of the matrix's scale."""

    suffix = "_scale_2"
    holds = NVFP4.holds

    def config(self, ignored):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignored}

    def encode(self, name, weight):
        parts = NVFP4.encode(name, weight)
        return {
            name: parts[name + "_packed"],
            name + "_scale": parts[name + "_scale"],
            name + "_scale_2": 1 / parts[name + "_global_scale"][0],
            name.removesuffix("weight") + "input_scale": torch.tensor(0.25),
        }

    def decode(self, name, tensors):
        del tensors[name.removesuffix("weight") + "input_scale"]
        return exact_nvfp4(
            tensors[name], tensors.pop(name + "_scale").float() * tensors.pop(name + "_scale_2")
        )


FORMATS = {
    "mxfp4": Mxfp4(),
    "int4": Compressed("pack-quantized", _INT4 | {"strategy": "group", "group_size": 32}),
    "int4_experts": Compressed(
        "pack-quantized", _INT4 | {"strategy": "group", "group_size": 16}, ".experts."
    ),
    "int4_by_row": Compressed("pack-quantized", _INT4 | {"strategy": "channel"}),
    "nvfp4": NVFP4,
    "nvfp4_modelopt": ModelOpt(),
}


def write(source, folder, layout):
    config, tensors, ignored = read_config(source), {}, []
    for name, tensor in read_tensors(source).items():
        if is_projection(name, tensor) and layout.holds(name, tensor):
            tensors |= layout.encode(name, tensor)
        else:
            tensors[name] = tensor
            ignored += [name.removesuffix(".weight")] if tensor.ndim == 2 else []
    # Kimi K2.5 has it among the text model's settings.
    config.get("text_config", config)["quantization_config"] = layout.config(sorted({"lm_head", *ignored}))
    return save_model(folder, tensors, config)


def decode(folder, layout):
    """The weights that were quantised, and the other tensors."""
    others = read_tensors(folder)
    names = [name.removesuffix(layout.suffix) for name in others if name.endswith(layout.suffix)]
    decoded = {name: layout.decode(name, others) for name in names}
    return decoded, {name: tensor for name, tensor in others.items() if name not in decoded}


def write_decoded(source, folder, layout):
    """In fp32, without the rounding to bf16 of compressed-tensors' NVFP4."""
    config, stored = read_config(source), read_tensors(source)
    del config.get("text_config", config)["quantization_config"]
    decoded, others = decode(source, layout)
    for name in decoded if layout is NVFP4 else ():
        scales = stored[name + "_scale"].float() / stored[name + "_global_scale"]
        decoded[name] = exact_nvfp4(stored[name + "_packed"], scales)
    return save_model(folder, {name: tensor.float() for name, tensor in (decoded | others).items()}, config)
