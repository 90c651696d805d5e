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


def attach(model, type="lora", **fields):
    """A new PEFT model. It targets every linear layer; on an expert model, attention and the experts."""
    config_class, defaults = _TYPES[type]
    if not hasattr(model.config, "num_local_experts"):
        targets = {"target_modules": "all-linear"}
    else:
        targets = {"target_modules": ATTENTION} | ({"target_parameters": EXPERTS} if type == "lora" else {})
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    config = config_class(task_type=task, **copy.deepcopy(defaults | targets | fields))
    return peft.get_peft_model(model, config)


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
