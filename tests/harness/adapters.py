"""Starting adapters, made and saved by PEFT, and the cards of exported ones."""

import copy
import re
from pathlib import Path

import peft
import pytest
import torch

from harness.reference import load_model, trainable

_TYPES = {
    "lora": (peft.LoraConfig, {"r": 4, "lora_alpha": 6}),
    "loha": (peft.LoHaConfig, {"r": 4, "alpha": 6}),
    "lokr": (peft.LoKrConfig, {"r": 2, "alpha": 3}),
    "oft": (peft.OFTConfig, {"oft_block_size": 8}),
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def every_target(model):
    """The full names of the text model's linear layers that PEFT can adapt, and the experts' parameters."""
    text = "model.language_model." if hasattr(model.config, "text_config") else "model."
    modules = [
        name
        for name, module in model.named_modules()
        if name.startswith(text) and isinstance(module, torch.nn.Linear) and "mixer.out_proj" not in name
    ]
    names = [name for name, value in model.named_parameters() if value.ndim == 3 and ".experts." in name]
    return modules, sorted({re.sub(r".*\.\d+\.", "", name) for name in names})


def attach(model, type="lora", **fields):
    """A new PEFT model. It targets every linear layer of the text model, and with LoRA the experts."""
    config_class, defaults = _TYPES[type]
    modules, experts = every_target(model)
    if (
        set(ATTENTION) == {name.rpartition(".")[2] for name in modules}
        or model.config.model_type == "qwen3_moe"
    ):
        modules = ATTENTION
    elif not experts and not hasattr(model.config, "text_config"):
        modules = "all-linear"
    targets = {"target_modules": modules} | (
        {"target_parameters": experts} if experts and type == "lora" else {}
    )
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = config_class(task_type=task, **copy.deepcopy(defaults | targets | fields))
    names = config.target_modules
    model = peft.get_peft_model(model, config)
    if experts and names == set(modules):
        # PEFT shortens a long list to names such as gate_proj, and then loads those as the experts'.
        model.peft_config["default"].target_modules = names
    return model


def make_adapter(folder, model_folder, seed=0, rows=None, **fields):
    """Every trainable tensor is moved off its initial value: with B at zero, A has no gradient to check."""
    torch.manual_seed(seed)
    model = attach(load_model(model_folder, rows=rows), **fields)
    with torch.no_grad():
        for name, parameter in trainable(model).items():
            parameter.add_(torch.randn_like(parameter), alpha=0.15 if "hada_" in name else 0.04)
    model.save_pretrained(folder)
    return Path(folder)


def run_card(folder):
    """The variables that the code on an adapter's card leaves, when it is run in the adapter's folder."""
    (code,) = re.findall(r"^```python\n(.*?)^```$", Path(folder, "README.md").read_text(), re.S | re.M)
    variables = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(code, variables)
    return variables


def card_loss(folder):
    """None if the card claims none."""
    row = re.search(r"^\| eval_loss \| `(.*)` \|$", Path(folder, "README.md").read_text(), re.M)
    return row and float(row[1])
