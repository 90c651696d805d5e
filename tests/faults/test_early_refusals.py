"""What `train` refuses, `prepare` and `plan` refuse in the same words, and none of them downloads weights
first."""

import json
import re
import shutil

import pytest
import safetensors.numpy
from harness import fixed_run
from harness.hub import REPOSITORIES
from harness.launch import Job, write_jsonl

WEIGHTS = "model.safetensors"
COMMANDS = ("train", "prepare", "plan")
GEMMA = {"model_type": "gemma", "head_dim": 8}
GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 1, "num_key_value_heads": None}
LOHA_ON_A_TABLE = {"adapter.type": "loha", "adapter.target_modules": ["q_proj", "lm_head"]}
MERGE = {"merge.after_training": True}


@pytest.fixture
def publish(hub, tmp_path, monkeypatch):
    """publish(folder, **changes to its config) puts a model on the Hub, and gives a job that names it."""
    local = fixed_run.make_job(tmp_path)
    settings = {key: value for key, value in local.settings.items() if not key.startswith("adapter.")}

    def make(folder=local.settings["model.path"], **changes):
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        files["config.json"] = json.dumps(json.loads(files["config.json"]) | changes)
        monkeypatch.setitem(REPOSITORIES, "acme/early", {"main": files})
        return Job(tmp_path, settings | {"model.path": "acme/early"})

    return make


def refusal(job, overrides=None, commands=COMMANDS):
    """The one message of all the commands."""
    results = [job.run(command, overrides, status=2, ranks=None) for command in commands]
    (message,) = {result.stderr[result.stderr.index("error: ") :] for result in results}
    return message


def asked_for_weights(server):
    return any(path.endswith(WEIGHTS) for path in server.requests)


# (changes to config.json, settings, part of the message)
REFUSED = {
    "falcon": ({"model_type": "falcon"}, {}, "the supported families are"),
    "wrapper": ({"model_type": "llava", "text_config": {}}, {}, "it wraps a text model in another"),
    "awq": ({"quantization_config": {"quant_method": "awq"}}, {}, 'quant_method is "awq"'),
    "gptq": ({"quantization_config": {"quant_method": "gptq"}}, {}, 'quant_method is "gptq"'),
    "contradiction": ({"rotary_dim": 4}, {}, "`rotary_dim`: 4"),
    "other_weights": ({"transformers_weights": "other.safetensors"}, {}, "transformers_weights"),
    "rope": ({"rope_scaling": {"rope_type": "dynamic"}}, {}, "the supported kinds of rope_scaling"),
    "no_context": ({"max_position_embeddings": 0}, {}, "`max_position_embeddings`: 0"),
    "no_target": ({}, {"adapter.target_modules": ["q_prj"]}, "q_prj"),
    "no_layer": ({}, {"adapter.exclude_modules": ".*"}, "nothing to train"),
    "loha_on_conv1d": (GPT2, {"adapter.type": "loha"}, "is a Conv1D"),
    "token_index": ({}, {"adapter.trainable_token_indices": [32]}, "distinct ids from 0 to 31"),
    "fp16": ({}, {"precision.compute": "fp16", "adapter.autocast_adapter_dtype": False}, "an fp32 adapter"),
    "best": ({}, {"checkpoint.result": "best", "data.eval": None}, "data.eval"),
    "merged_bias": ({}, MERGE | {"adapter.lora_bias": True}, "cannot be merged"),
    "merged_dtype": ({}, MERGE | {"merge.dtype": "nf4"}, "nf4 can hold no layer"),
    "merged_gemma": (GEMMA, MERGE | LOHA_ON_A_TABLE, "only with the two tied"),
    "merge_output": ({}, MERGE | {"merge.output": "model"}, "is not the result of a merge"),
    "export_output": ({}, {"export.output": "model"}, "Upcast did not write it"),
    "no_start": ({}, {"adapter.init_from": "./absent"}, "absent"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_model_or_setting_is_refused_before_the_download(hub, publish, case):
    changes, settings, words = REFUSED[case]
    assert words in refusal(publish(**changes), settings)
    assert not asked_for_weights(hub)


def test_data_is_refused_before_the_download(hub, publish, tmp_path):
    job = publish()
    assert "absent.jsonl does not exist" in refusal(job, {"data.train": "absent.jsonl"}, ("train", "prepare"))
    write_jsonl(tmp_path / "eval.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [1, 32]}])
    assert "eval.jsonl:2" in refusal(job)
    assert not asked_for_weights(hub)


def test_a_starting_adapter_is_refused_before_the_download(hub, publish, tmp_path):
    first = publish().variant("first", {"model.path": tmp_path / "model"})
    first.run(ranks=None)
    start = {"adapter.init_from": first.adapter}
    assert "adapter.r" in refusal(publish(), start | {"adapter.r": 3})
    everything = (*COMMANDS, "eval", "merge", "export")
    assert "mlp.gate_proj.lora_B" in refusal(publish(intermediate_size=32), start, everything)
    shutil.rmtree(tmp_path / "home")  # the stand-in for the Hub has one commit for every model
    assert "falcon" in refusal(publish(model_type="falcon"), start, ("eval", "merge"))
    shutil.rmtree(tmp_path / "home")
    assert "can hold no layer" in refusal(publish(), start | {"merge.dtype": "nf4"}, ["merge"])
    assert not asked_for_weights(hub)


def test_a_stopped_run_refuses_changes_before_the_download(hub, publish, tmp_path):
    job = publish()
    job.run(overrides={"train.stop_after_steps": 2}, ranks=2)
    shutil.rmtree(tmp_path / "home")
    hub.requests.clear()
    assert "a run cannot change this:\n  adapter.r" in refusal(job, {"adapter.r": 3})
    assert "'checkpoint.allow_changes=[train.seed]'" in refusal(job, {"train.seed": 1})
    assert not asked_for_weights(hub)

    allowed = {"train.seed": 1, "checkpoint.allow_changes": ["train.seed"]}
    assert job.run(overrides=allowed, ranks=None).stderr.count("Allowed change: train.seed") == 1
    assert job.summary()["steps"] == 6


def test_only_the_weights_show_a_missing_tensor(hub, publish, tmp_path):
    weights = fixed_run.make_weights()
    del weights["model.norm.weight"]
    safetensors.numpy.save_file(weights, tmp_path / "model" / WEIGHTS)
    assert "has no tensor model.norm.weight" in refusal(publish(), commands=("prepare", "train"))


def test_prepare_refuses_renumbered_tokens_with_frozen_rows(publish, tiny_model, tmp_path):
    model = tiny_model("llama", tokenizer=True)
    other = shutil.copytree(model, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["w5"], ids["w6"] = ids["w6"], ids["w5"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    message = refusal(publish(model), {"model.tokenizer": other}, ("prepare", "train"))
    assert "whose rows are frozen (ids 5, 6)" in message


def test_prepare_takes_a_folder_without_weights_but_not_one_with_others(tmp_path):
    job = fixed_run.make_job(tmp_path)
    weights = (tmp_path / "model" / WEIGHTS).rename(tmp_path / "model/pytorch_model.bin")
    assert "reads only safetensors" in refusal(job, commands=("prepare", "train"))
    weights.unlink()
    assert "holds no weights yet" in job.run("prepare", ranks=None).stderr
    assert "q_prj" in refusal(job, {"adapter.target_modules": ["q_prj"]}, ("prepare", "plan"))


def test_prepare_follows_the_rows_of_a_starting_adapter(make_job, tiny_model, start_adapter):
    model = tiny_model("llama")
    rows = json.loads((model / "config.json").read_text())["vocab_size"]
    adapter = start_adapter(model, rows=rows + 2, modules_to_save=["embed_tokens", "lm_head"])
    job = make_job(model, adapter=adapter, records=[{"input_ids": [1, rows + 1]}])
    assert "data.train: 1 example" in job.run("prepare", ranks=None).stdout
    assert "train.jsonl:1" in refusal(job, {"adapter.init_from": None})


def test_a_run_of_the_earlier_release_keeps_its_first_reading(tmp_path):
    job = fixed_run.make_job(tmp_path)
    (tmp_path / "model/config.json").write_text(json.dumps(fixed_run.CONFIG | {"sliding_window": 5}))
    assert "`sliding_window`: 5" in refusal(job)
    shutil.copytree(fixed_run.VERSION_1, job.checkpoint(4))
    for command in ("plan", "prepare"):
        job.run(command, {"checkpoint.allow_changes": ["model.path"]}, ranks=None)


def test_paths_are_printed_as_text(tmp_path):
    folder = tmp_path / "a\x1b[2Jb"
    folder.mkdir()
    job = fixed_run.make_job(folder)
    for command, overrides in [("prepare", {}), ("plan", {}), ("plan", {"data.train": "absent.jsonl"})]:
        result = job.run(command, overrides, ranks=None)
        assert r"a\x1b[2Jb" in result.stdout
        assert not re.search("\x1b", result.stdout + result.stderr)
