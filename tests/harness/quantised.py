"""Writes quantised model folders as other tools do, and reads them without any of Upcast's code."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from harness.models import read_config, read_tensors, write_config
from harness.requirements import require_module

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
STATE = ".quant_state.bitsandbytes__nf4"
# Routers, convolutions, biases, and the modules for images and sound.
_WIDE = r"\.(gate|router|router\.proj|shared_expert_gate|conv|conv1d)\.weight|_bias|vision|visual|audio"


def is_projection(name, tensor):
    in_block = re.search(r"(^|\.)(layers|h|blocks?)\.\d+\.", name)
    is_matrix = tensor.ndim > 1 and not re.search(_WIDE, name)
    return (in_block and is_matrix) or name.endswith("per_layer_model_projection.weight")


def _spread(scales, shape, block):
    rows, cols = shape[-2:]
    return scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :cols]


@dataclass(frozen=True)
class Fp8:
    config: dict | None
    block: tuple | None = None  # None for a side, or for both, spans the matrix
    suffix: str | None = "_scale_inv"  # None: no scales
    scale_dtype: torch.dtype = torch.float32
    scale_shape: tuple | None = None
    power_of_two: bool = False
    dtype: torch.dtype = E4M3

    def encode(self, name, weight):
        if self.suffix is None:
            return {name: weight.to(self.dtype)}
        sides = zip(self.block or (None, None), weight.shape[-2:], strict=True)
        block = [side or whole for side, whole in sides]
        largest = torch.finfo(self.dtype).max
        magnitudes = weight.float().abs().view(-1, *weight.shape[-2:])
        scales = torch.nn.functional.max_pool2d(magnitudes, block, ceil_mode=True) / largest
        scales = scales if weight.ndim == 3 else scales[0]
        scales = scales.log2().ceil().exp2() if self.power_of_two else scales.to(self.scale_dtype).float()
        codes = (weight.float() / _spread(scales, weight.shape, block)).clamp(-largest, largest)
        stored = scales.log2() + 127 if self.scale_dtype == torch.uint8 else scales
        stored = stored if self.scale_shape is None else stored.view(self.scale_shape)
        tensors = {name: codes.to(self.dtype), name + self.suffix: stored.to(self.scale_dtype)}
        if (self.config or {}).get("activation_scheme") == "static":
            tensors[name.removesuffix("weight") + "input_scale"] = torch.tensor(0.25)
        return tensors


@dataclass(frozen=True)
class Nf4:
    nested: bool = True
    blocksize: int = 64
    storage: torch.dtype = torch.uint8

    @property
    def config(self):
        return {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": self.nested,
            "bnb_4bit_quant_storage": str(self.storage).removeprefix("torch."),
        }

    def encode(self, name, weight):
        codes, state = require_module("bitsandbytes.functional").quantize_4bit(
            weight.contiguous(),
            blocksize=self.blocksize,
            compress_statistics=self.nested,
            quant_type="nf4",
            quant_storage=self.storage,
        )
        return {name: codes} | {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}

    def round_trip(self, weight):
        """Expert by expert. bitsandbytes' own CPU decoder can go wrong when blocks cross rows."""
        if weight.ndim == 3:
            return torch.stack([self.round_trip(expert) for expert in weight])
        return _decode_nf4(self.encode("weight", weight), "weight")


def _fp8(block, **fields):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, **fields}


def _compressed(strategy, **fields):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, **fields}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


RAGGED = (28, 36)  # divides no side of the tiny models
_UE8M0 = _fp8(RAGGED, scale_fmt="ue8m0")
LAYOUTS = {
    "fp8_block": Fp8(_fp8(RAGGED), RAGGED),
    "fp8_block_bf16_scales": Fp8(_fp8(RAGGED), RAGGED, scale_dtype=torch.bfloat16),
    "fp8_tensor": Fp8(_fp8(None, activation_scheme="static"), scale_shape=()),
    "ue8m0_bytes": Fp8(_UE8M0, RAGGED, scale_dtype=torch.uint8, power_of_two=True),
    "ue8m0_typed": Fp8(_UE8M0, RAGGED, scale_dtype=torch.float8_e8m0fnu, power_of_two=True),
    "ue8m0_fp32": Fp8(_UE8M0, RAGGED, power_of_two=True),
    "compressed_tensor": Fp8(_compressed("tensor"), suffix="_scale", scale_shape=(1,)),
    "compressed_channel": Fp8(_compressed("channel"), (1, None), "_scale", torch.bfloat16),
    "compressed_block": Fp8(_compressed("block", block_structure=RAGGED), RAGGED, "_scale", torch.float16),
    "unscaled_e4m3": Fp8(None, suffix=None),
    "unscaled_e5m2": Fp8(None, suffix=None, dtype=E5M2),
    "nf4": Nf4(),
    "nf4_single": Nf4(nested=False, blocksize=128, storage=torch.bfloat16),
}


def save_model(folder, tensors, config):
    Path(folder).mkdir(parents=True)
    contiguous = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(contiguous, Path(folder, "model.safetensors"), {"format": "pt"})
    write_config(folder, config)
    return Path(folder)


def _is_turned(config):
    """transformers transposes GPT-2's [in, out] weights before bitsandbytes sees them."""
    return config["model_type"] == "gpt2"


def write_quantised(source, folder, layout):
    config, tensors = read_config(source), {}
    turned = isinstance(layout, Nf4) and _is_turned(config)
    for name, tensor in read_tensors(source).items():
        if is_projection(name, tensor):
            tensors |= layout.encode(name, tensor.T if turned else tensor)
        else:
            tensors[name] = tensor
    return save_model(
        folder, tensors, config | ({"quantization_config": layout.config} if layout.config else {})
    )


def _decode_nf4(tensors, name):
    state = json.loads(bytes(tensors.pop(name + STATE).tolist()))
    packed = tensors[name].flatten().view(torch.uint8).long()
    count = math.prod(state["shape"])
    codes = torch.stack([packed >> 4, packed & 15], 1).flatten()[:count]
    absmax = tensors.pop(name + ".absmax")
    if "nested_offset" in state:
        reach = tensors.pop(name + ".nested_absmax").repeat_interleave(state["nested_blocksize"])
        absmax = tensors.pop(name + ".nested_quant_map")[absmax.long()] * reach[: len(absmax)]
        absmax += state["nested_offset"]
    scales = absmax.double().repeat_interleave(state["blocksize"])[:count]
    return (tensors.pop(name + ".quant_map").double()[codes] * scales).view(state["shape"])


def _decode_fp8(codes, scales, quantization):
    scales = (scales.double() - 127).exp2() if scales.dtype == torch.uint8 else scales.float().double()
    groups = list(quantization.get("config_groups", {}).values())
    block = groups[0]["weights"].get("block_structure") if groups else quantization["weight_block_size"]
    if block:
        sides = zip(codes.shape[-2:], block, strict=True)
        assert list(scales.shape[-2:]) == [math.ceil(whole / side) for whole, side in sides]
        scales = _spread(scales, codes.shape, block)
    return codes.double() * scales


def decode(folder):
    """The folder's weights in fp64. A stale scale stays among them, as a tensor too many."""
    config, tensors = read_config(folder), read_tensors(folder)
    for name in list(tensors):
        if name + STATE in tensors:
            values = _decode_nf4(tensors, name)
            tensors[name] = values.T if _is_turned(config) else values
        for scale in (name + "_scale_inv", name + "_scale"):
            if scale in tensors and tensors[name].dtype in (E4M3, E5M2):
                tensors[name] = _decode_fp8(tensors[name], tensors.pop(scale), config["quantization_config"])
    return {name: tensor.double() for name, tensor in tensors.items() if not name.endswith("input_scale")}


def write_decoded(source, folder):
    config = {key: value for key, value in read_config(source).items() if key != "quantization_config"}
    return save_model(folder, {name: tensor.float() for name, tensor in decode(source).items()}, config)


def write_as_loaded(source, folder, storage):
    """An fp32 folder with the values that model.storage should give."""
    if storage != "nf4":
        layout = Fp8(_fp8((128, 128)), (128, 128), dtype=E5M2 if storage == "fp8_e5m2" else E4M3)
        return write_decoded(write_quantised(source, f"{folder}-codes", layout), folder)
    config, tensors = read_config(source), read_tensors(source)
    for name, tensor in tensors.items():
        if is_projection(name, tensor):
            turned = _is_turned(config) or (config["model_type"] == "gpt_oss" and tensor.ndim == 3)
            tensors[name] = Nf4().round_trip(tensor.mT).mT if turned else Nf4().round_trip(tensor)
    return save_model(folder, {name: tensor.float() for name, tensor in tensors.items()}, config)
