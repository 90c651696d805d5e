"""An adapter's patterns select what they select in PEFT, and their cost is bounded."""

import json
import re
import shutil

import peft
import pytest
import safetensors.torch
from harness.adapters import attach
from harness.reference import load_model

ONE_STEP = {"train.max_steps": 1, "data.eval": None, "adapter.r": 4, "adapter.lora_alpha": 6}
LISTED = {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}
SELECTIONS = {
    "groups_and_flags": {
        "target_modules": r"(?ix) .* \. (?P<kind>[QV]) _PROJ \Z  # attention | and no more",
        "exclude_modules": r".*(?<=\.0\.)self_attn\.v.*|q_proj",
    },
    "counts_and_sets": {
        "target_modules": r"model\.layers\.\d{,2}\..*\.(up|[[:k])_proj|.*\.o|.*\u0064own_proj",
        "rank_pattern": {r"(?<=mlp\.)u.*": 2, "_proj": 7, r"^model\.layers\.1\..*": 3, "(?i:K)_proj": 5},
    },
    "layers": LISTED | {"layers_pattern": ["blocks", r"(?:h|l\w{,5})(?<!x)"]},
    "saved_keeps_adapters_out": {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["m.p"]},
}


def shapes(folder):
    tensors = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    # An export pads every A to the largest rank, with rows of zeros.
    return {name: int(values.any(1).sum()) for name, values in tensors.items() if "lora_A" in name}


def settings_of(fields):
    return ONE_STEP | {f"adapter.{key}": value for key, value in fields.items()}


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize("name", SELECTIONS)
def test_the_modules_and_ranks_are_pefts(make_job, tiny_model, tmp_path, name):
    attach(load_model(tiny_model("llama")), **SELECTIONS[name]).save_pretrained(tmp_path)
    # Only a folder may name a module to save that the model lacks.
    from_folder = "modules_to_save" in SELECTIONS[name]
    job = make_job("llama", settings_of(SELECTIONS[name]), tmp_path if from_folder else False)
    job.run(ranks=None)
    assert shapes(job.adapter) == shapes(tmp_path)
    peft.PeftModel.from_pretrained(load_model(tiny_model("llama")), job.adapter)


@pytest.mark.parametrize("pattern", ["(layers|h)", "layers|h"])
def test_layers_that_peft_would_misread_are_exported_by_name(make_job, tiny_model, tmp_path, pattern):
    attach(load_model(tiny_model("llama")), **LISTED).save_pretrained(tmp_path)
    job = make_job("llama", settings_of(LISTED | {"layers_pattern": pattern}), False)
    job.run(ranks=None)
    loaded = peft.PeftModel.from_pretrained(load_model(tiny_model("llama")), job.adapter)
    loaded.save_pretrained(tmp_path / "again", save_embedding_layers=False)
    assert shapes(job.adapter).keys() == shapes(tmp_path).keys() == shapes(tmp_path / "again").keys()


@pytest.mark.parametrize(
    "fields",
    [
        {"target_modules": r".*\.(?<kind>q)_proj"},
        {"target_modules": r".*\p{L}_proj"},
        {"rank_pattern": {"(?i)Q_PROJ": 2}},
    ],
    ids=json.dumps,
)
def test_what_peft_could_not_load_is_refused(make_job, tiny_model, fields):
    with pytest.raises((re.error, TypeError, ValueError)):
        attach(load_model(tiny_model("llama")), **fields)
    message = make_job("llama", settings_of(fields), False).run("plan", status=2, ranks=None).stderr
    assert f"adapter.{list(fields)[-1]}" in message


def test_a_pattern_that_backtracks_without_end_is_refused(make_job):
    job = make_job("llama", settings_of({"target_modules": "(.*)*q_proj"}), False)
    assert "adapter.target_modules: '(.*)*q_proj' is too costly" in job.run(status=2, ranks=2).stderr


@pytest.mark.parametrize(("depth", "in_folder"), [(30_000, False), (30_000, True), (5_000, True)])
def test_nested_brackets_are_refused(make_job, tiny_model, start_adapter, tmp_path, depth, in_folder):
    fields = LISTED | {"layers_pattern": "(" * depth + "layers" + ")" * depth}
    if in_folder:
        folder = shutil.copytree(start_adapter(tiny_model("llama")), tmp_path / "adapter")
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))
        job = make_job("llama", ONE_STEP, folder)
    else:
        job = make_job("llama", settings_of(fields), False)
    message = job.run(status=2, ranks=None).stderr
    assert "adapter.layers_pattern" in message
    assert "limit of" in message
    assert len(message) < 1000
