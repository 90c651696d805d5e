"""`upcast plan`, the memory that long examples need, and the traffic and trace of real runs."""

import json
import re
import shutil

import psutil
import pytest
from harness import compare, fixed_run, reference
from harness.launch import ROOT, run, write_jsonl

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}
RECOMPUTE = {"train.recompute": True, "train.max_steps": 2, "data.eval": None}


def planned(text, kind):
    return int(re.search(rf"^  {kind} +[\d.]+ \w+ +(\d+)$", text, re.MULTILINE)[1])


@pytest.fixture
def plan_70b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))

    def plan(*options, status=0, **settings):
        overrides = {"model.path": tmp_path} | settings
        return run("plan", *options, overrides=overrides, ranks=None, status=status, cwd=tmp_path)

    return plan


def test_a_config_alone_sizes_the_base(plan_70b):
    text = plan_70b("--gpu-memory", "80", "--ranks=8").stdout
    fused = [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)]
    room_for_lora = 80 * sum((rows + 64) * (cols + 64) - rows * cols for rows, cols in fused)
    assert planned(text, "base") == pytest.approx(2 * (70_553_706_496 + room_for_lora) / 8, rel=1e-4)
    assert "It fits" in text


def test_a_plan_that_does_not_fit_says_what_to_change(plan_70b):
    text = plan_70b("--gpu-memory", "80").stdout
    assert "does not fit" in text and "more ranks" in text and "nf4" in text
    assert "It fits" in plan_70b("--gpu-memory", "80", **{"model.storage": "nf4"}).stdout


def test_the_shard_group_grows_beyond_a_node_when_it_must(plan_70b):
    text = plan_70b("--gpu-memory", "32", "--ranks", "16", "--ranks-per-node", "4").stdout
    assert "16 ranks share each copy" in text and "It fits" in text


@pytest.mark.parametrize("options", [("--ranks", "1.5"), ("--gpu-memory", "lots"), ("--gpus", "8")])
def test_a_bad_option_is_named(plan_70b, options):
    assert options[0] in plan_70b(*options, status=2).stderr


def test_an_explicit_length_gives_the_figure_in_the_docs(plan_70b):
    text = plan_70b(ROOT / "configs/llama-70b-nf4.yaml", "--gpu-memory", "80", "--ranks", "32").stdout
    assert "2 example(s) of 8192 tokens" in text
    assert planned(text, "total") / 2**30 == pytest.approx(64.1, abs=0.05)


def test_without_data_auto_is_2048_or_the_context(plan_70b, tmp_path):
    explicit = plan_70b("--gpu-memory", "80", **{"data.max_length": 2048}).stdout
    for data, why in [
        (None, "data.train is not set"),
        (tmp_path / "*.jsonl", f"{tmp_path}/*.jsonl is not here"),
        ("hf://datasets/acme/set/a.jsonl", "a plan does not download hf://datasets/acme/set/a.jsonl"),
    ]:
        text = plan_70b("--gpu-memory", "80", **{"data.train": data}).stdout
        assert text == f"Without data ({why}), data.max_length: auto is taken as 2048.\n{explicit}"
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"max_position_embeddings": 512}))
    assert "taken as 512, the model's context.\n" in plan_70b().stdout
    assert "of 4096 tokens" in plan_70b(**{"data.max_length": 4096}).stdout


def test_a_config_without_its_tokenizer_is_planned_without_the_text(plan_70b, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "Hello"}])
    assert "taken as 2048" in plan_70b(**{"data.train": data, "cache_dir": tmp_path / "cache"}).stdout


@pytest.mark.parametrize("key", ["model.new_tokens", "model.special_tokens"])
def test_each_added_token_has_a_row_in_both_tables(plan_70b, key):
    more = planned(plan_70b(**{key: ["<a>", "<b>"]}).stdout, "gradients")
    assert more - planned(plan_70b().stdout, "gradients") == 2 * 2 * 8192 * 4


def test_the_longest_example_of_either_store_sizes_the_plan(tmp_path):
    job = fixed_run.make_job(tmp_path)
    (tmp_path / "model/model.safetensors").unlink()
    job.settings["train.global_batch_size"] = 1
    data = write_jsonl(job.settings["data.eval"], [{"input_ids": [1, 2]}, {"input_ids": [1] * 1500}])
    text = job.run("plan", ranks=2).stdout
    assert text.startswith(f"The longest example is {data}:2, with 1500 tokens.\n")
    same, shorter = (job.run("plan", {"data.max_length": n}, ranks=2).stdout for n in (1500, 600))
    assert planned(text, "activations") == planned(same, "activations") > planned(shorter, "activations")
    assert shorter.startswith("An estimate")


YARN = {"rope_type": "yarn", "factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
POSITIONS, TRAINED = "max_position_embeddings", "original_max_position_embeddings"
CONTEXTS = {
    "stated": ({POSITIONS: 100}, 100),
    "default": ({}, 2048),
    "linear": ({POSITIONS: 100, "rope_scaling": LINEAR}, 400),
    "yarn": ({POSITIONS: 100, "rope_parameters": YARN}, 400),
    "yarn_on_the_default": ({"rope_parameters": YARN}, 8192),
    "yarn_beyond_the_stated": ({POSITIONS: 100, "rope_scaling": YARN | {TRAINED: 80}}, 320),
    "yarn_counted": ({POSITIONS: 100, "rope_scaling": YARN | {TRAINED: 25}}, 100),
    "llama3": ({POSITIONS: 100, "rope_scaling": LLAMA3 | {TRAINED: 50}}, 100),
    "gemma3": ({"model_type": "gemma3_text", POSITIONS: 100, "rope_scaling": LINEAR}, 100),
    "qwen2": ({"model_type": "qwen2"}, 32768),
    "gpt2": ({"model_type": "gpt2"}, 1024),
    "opt": ({"model_type": "opt", POSITIONS: 100}, 100),
    "t5": ({"model_type": "t5", "n_positions": 512}, 40_000 + 2),
}


@pytest.mark.parametrize("case", CONTEXTS)
def test_an_example_stays_whole_up_to_the_models_context(tmp_path, case):
    changes, longest = CONTEXTS[case]
    job = fixed_run.make_job(tmp_path)
    (tmp_path / "model/config.json").write_text(json.dumps(fixed_run.CONFIG | changes))
    record = {"input_ids": [1] * 40_000} | ({"labels": [1, 2]} if case == "t5" else {})
    write_jsonl(job.settings["data.train"], [record])
    text = job.run("plan", {"data.eval": None, "data.overlong": "truncate"}, ranks=None).stdout
    assert f"train.jsonl:1, with {longest} tokens" in text


def test_a_long_example_is_trained_and_scored_whole(make_job, tiny_model):
    records = [{"input_ids": [3 + n * n % 89 for n in range(length)]} for length in (9, 3000, 40, 700)]
    settings = {"train.micro_batch_tokens": 64, "train.max_steps": 2}
    job = make_job(tiny_model("llama", max_position_embeddings=4096), settings, records=records)
    write_jsonl(job.settings["data.eval"], records[:2])
    job.run(ranks=2)
    compare.assert_same_metrics(job, reference.train(job))
    compare.assert_peft_gives_the_eval_loss(job)
    assert job.run("eval", ranks=None).json()["eval_tokens"] == 8 + 2999


@pytest.mark.parametrize(("command", "key"), [("train", "train"), ("train", "eval"), ("eval", "eval")])
def test_an_example_that_cannot_fit_is_named_before_step_1(make_job, tiny_model, command, key):
    width = 1 << 16
    sizes = {"hidden_size": 8, "intermediate_size": width, "num_hidden_layers": 1}
    job = make_job(tiny_model("llama", max_position_embeddings=1 << 30, **sizes), {"train.max_steps": 1})
    tokens = psutil.virtual_memory().total // (4 * width)  # of which a block has five such rows at once
    data = write_jsonl(job.settings[f"data.{key}"], [{"input_ids": [3, 4]}, {"input_ids": [3] * tokens}])
    stderr = job.run(command, status=2, ranks=None).stderr
    assert f"error: {data}:2: this example has {tokens} tokens" in stderr
    assert not (job.output / "metrics.jsonl").exists()

    length = re.search(r"set data.max_length=(\d+), with data.overlong=drop or truncate", stderr)[1]
    if command == "train":
        assert f"Shorter examples fit: set data.max_length={length}," in job.run("plan", ranks=None).stdout
        assert "It fits" in job.run("plan", {"data.max_length": int(length)}, ranks=None).stdout
    job.run(command, {"data.max_length": int(length), "data.overlong": "drop"}, ranks=None)


def test_recomputation_gathers_what_was_planned_however_many_micro_batches(make_job, tiny_model, tmp_path):
    job = make_job(settings=RECOMPUTE, adapter=False)
    shutil.copy(tiny_model("llama") / "config.json", tmp_path)
    plan = job.run("plan", {"model.path": tmp_path, "data.max_length": 64}, ranks=2).stdout
    firsts = []
    for tokens in (8, 4096):
        variant = job.variant(str(tokens), {"train.micro_batch_tokens": tokens})
        variant.run(ranks=2)
        firsts.append(variant.column("gathered_bytes")[0])
    assert firsts[0] == firsts[1] == pytest.approx(planned(plan, "gathered"), rel=0.01)


def test_the_trace_has_every_stage_of_every_rank(make_job):
    job = make_job(settings=RECOMPUTE | {"train.trace": True}, adapter=False)
    job.run(ranks=2)
    events = json.loads((job.output / "trace.json").read_text())["traceEvents"]
    for rank in (0, 1):
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == rank]
        names = [span["name"] for span in spans]
        for name in ("model.layers.0 forward", "lm_head", "model.layers.0 backward", "optimizer"):
            assert names.count(name) == 2
        assert all(span["dur"] >= 0 for span in spans)
