"""Every command gives the model that was trained, from what the run has recorded."""

import json
import shutil
import time

import numpy
import pytest
import safetensors.numpy
import yaml
from harness.launch import run, write_jsonl
from harness.small_runs import ALLOW, TEMPLATE, make_job, remedy, step_of, unlike_counting

ENDS_IN_NEW_TOKEN = TEMPLATE.replace("</s>", "<over>")


@pytest.fixture
def chat(tmp_path):
    """The job file has neither the template nor the token that ends its turns."""
    job = make_job(tmp_path, chat=True)
    job.template = tmp_path / "template.jinja"
    job.template.write_text(ENDS_IN_NEW_TOKEN)
    job.once = {"data.chat_template": job.template, "model.new_tokens": ["<over>"]}
    return job


def assert_ships_what_trained(folder):
    assert (folder / "chat_template.jinja").read_text() == ENDS_IN_NEW_TOKEN
    assert "<over>" in (folder / "tokenizer.json").read_text()
    assert 32 in json.loads((folder / "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.parametrize("fate", ["left", "edited", "deleted"])
def test_a_run_keeps_its_template_tokens_and_stop_token(chat, fate):
    whole = chat.variant("whole")
    whole.run("train", chat.once)
    chat.run("train", chat.once | {"train.stop_after_steps": 4})
    if fate == "edited":
        chat.template.write_text(TEMPLATE)
    elif fate == "deleted":
        chat.template.unlink()
    shutil.rmtree(chat.settings["cache_dir"])
    chat.run()
    assert chat.column("loss") == whole.column("loss")
    shutil.rmtree(chat.adapter)
    chat.run("export")
    chat.in_folder("merge")
    assert chat.loss() == whole.eval_losses()[8]
    chat.delete_checkpoints()
    chat.run("merge", {"merge.output": chat.folder / "late"})
    for folder in chat.adapter, chat.merged, chat.folder / "late":
        assert_ships_what_trained(folder)


def test_a_run_outlives_the_adapter_that_brought_its_tokens(chat):
    chat.run("train", chat.once)
    second = chat.variant("second", {"adapter.init_from": chat.adapter})
    second.run("train", {"train.stop_after_steps": 4})
    shutil.rmtree(chat.output)
    second.run()
    second.run("merge")
    assert_ships_what_trained(second.merged)


def test_another_template_must_be_allowed(chat):
    chat.run("train", chat.once | {"train.stop_after_steps": 4})
    other = chat.folder / "other.jinja"
    other.write_text("\ufeff" + ENDS_IN_NEW_TOKEN + "\r\n")  # the same, as another editor saves it
    chat.run("eval", {"data.chat_template": other})
    other.write_text(TEMPLATE)
    for verb in "merge", "train":
        words = remedy(chat.run(verb, {"data.chat_template": other}, status=2).stderr)
        run(verb, chat.config, f"data.chat_template={other}", *words, ranks=None)
    for folder in chat.merged, chat.adapter:
        assert (folder / "chat_template.jinja").read_text() == TEMPLATE
    chat.run("export", {"checkpoint.from": 4})
    assert_ships_what_trained(chat.adapter)


def test_the_date_in_a_template_is_the_runs_first(chat):
    """Two time zones a day apart, both just past midnight, so that neither's date changes in the test."""
    hour = time.gmtime().tm_hour
    today, tomorrow = {"TZ": f"DAY{hour}"}, {"TZ": f"DAY{hour - 24}"}
    chat.template.write_text("w{{ 6 + strftime_now('%w') | int }} " + TEMPLATE)
    chat.settings["data.chat_template"] = chat.template
    whole = chat.variant("whole")
    whole.run(env=today)
    chat.run("train", {"train.stop_after_steps": 4}, env=today)
    shutil.rmtree(chat.settings["cache_dir"])
    chat.run(env=tomorrow)
    assert chat.column("loss") == whole.column("loss")
    later = chat.variant("later")
    later.run(env=tomorrow)
    assert later.column("loss") != whole.column("loss")


def test_auto_compute_is_what_the_run_began_with(tmp_path):
    """No CPU resolves `auto` to fp16, as an older GPU does."""
    job = make_job(tmp_path, {"precision.compute": "auto"})
    job.run("train", {"precision.compute": "fp16", "train.stop_after_steps": 4})
    job.run()
    assert min(job.column("loss_scale")) > 1

    auto = job.variant("auto")
    auto.run()
    recorded = json.loads((auto.checkpoint(8) / "manifest.json").read_text())["settings"]
    assert recorded["precision.compute"] == auto.summary()["precision"][-1]["dtype"]


def test_a_setting_that_the_user_does_not_repeat_stays(tmp_path):
    job = make_job(tmp_path)
    once = {"optimizer.schedule": "linear", "adapter.lora_dropout": 0.1, "train.seed": 5}
    whole = job.variant("whole", once)
    whole.run()
    job.run("train", once | {"train.stop_after_steps": 4})
    job.run()
    assert job.column("loss") == whole.column("loss")


@pytest.fixture
def overfits(tmp_path):
    """Its evaluation gets worse."""
    job = make_job(tmp_path, {"train.eval_every": 2, "train.max_steps": 30, "checkpoint.keep": 1})
    write_jsonl(job.settings["data.eval"], unlike_counting(1, 6))
    return job


@pytest.mark.parametrize("setting", [{"train.early_stopping": 2}, {"checkpoint.result": "best"}], ids=str)
def test_every_output_is_of_the_best_step(overfits, setting):
    job = overfits
    ending = job.run("train", setting | {"merge.after_training": True}).stderr
    losses = {step: loss for step, loss in job.eval_losses().items() if step > 0}
    best = min(losses, key=losses.get)
    assert best < job.summary()["steps"]
    assert step_of(job.adapter) == step_of(job.merged) == job.summary()["result_step"] == best
    assert f"The result is step {best}" in ending
    assert job.merged_loss() == pytest.approx(losses[best], rel=1e-5)

    # The job file knows nothing of the setting.
    shutil.rmtree(job.merged)
    job.run("merge")
    assert step_of(job.merged) == job.run("eval").json()["step"] == best
    assert job.run("eval", {"checkpoint.result": "last"}).json()["step"] == job.summary()["steps"]


def test_a_finished_run_can_be_given_another_result(overfits):
    job = overfits
    assert "checkpoint.result=best" in job.run().stderr
    job.run("train", {"checkpoint.result": "best"})
    job.run()
    assert step_of(job.adapter) == job.summary()["result_step"] == job.summary()["best_step"] < 30


@pytest.fixture
def two_runs(tmp_path):
    first = make_job(tmp_path)
    second = first.variant("second", {"train.seed": 1, "adapter.r": 4, "train.max_steps": 4})
    first.run()
    second.run()
    return first, second


def test_an_adapter_that_the_user_names_is_not_passed_over(two_runs):
    job, other = two_runs
    named, wanted = {"adapter.init_from": other.adapter}, pytest.approx(other.eval_losses()[4], rel=1e-5)
    assert job.in_folder("eval", named).json()["eval_loss"] == wanted
    job.in_folder("merge", named)
    assert job.merged_loss() == wanted
    assert "adapter.init_from" in job.in_folder("train", named, status=2).stderr
    assert "export.output" in job.in_folder("export", named, status=2).stderr
    job.in_folder("eval", named | {"checkpoint.from": 2}, status=2)
    job.in_folder("eval", {"adapter.init_from": job.folder / "mistyped"}, status=2)
    assert step_of(job.adapter) == 8


def test_a_job_file_in_another_folder_does_not_score_the_base(tmp_path):
    job = make_job(tmp_path)
    job.settings["output"] = None
    job.run()
    (tmp_path / "elsewhere").mkdir()
    elsewhere = {"ranks": None, "cwd": tmp_path / "elsewhere"}
    message = run("eval", job.config, status=2, **elsewhere).stderr
    assert str(tmp_path / "elsewhere/runs/job") in message
    job.output = tmp_path / "runs/job"
    base = run("eval", job.config, *remedy(message), **elsewhere).json()
    assert base["eval_loss"] == pytest.approx(job.eval_losses()[0], rel=1e-6)


def copy_of_model(job, name, change):
    folder = shutil.copytree(job.settings["model.path"], job.folder / name)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(change(tensors), folder / "model.safetensors")
    return folder


def test_an_adapter_knows_its_base_in_any_precision(tmp_path):
    job = make_job(tmp_path)
    job.run()
    rng = numpy.random.default_rng(0)

    def tuned(dtype):
        noisy = lambda value: (value * (1 + 0.02 * rng.standard_normal(value.shape))).astype(dtype)  # noqa: E731
        return lambda tensors: {name: noisy(value) for name, value in tensors.items()}

    half = copy_of_model(job, "half", lambda tensors: {k: v.astype("float16") for k, v in tensors.items()})
    user = job.variant("user", {"adapter.init_from": job.adapter})
    assert user.loss({"model.path": half}) == pytest.approx(job.eval_losses()[8], rel=1e-3)
    job.run("eval", {"model.path": half})
    for dtype in "float32", "float16":
        other = {"model.path": copy_of_model(job, dtype, tuned(dtype))}
        for verb in "eval", "merge", "train":
            assert "model.path" in user.run(verb, other, status=2).stderr
        assert "Allowed change" in user.run("eval", other | {ALLOW: ["model.path"]}).stderr


def test_an_adapter_of_a_base_fits_its_nf4_copy_and_no_others(make_job, tiny_model):
    from harness.quantised import Nf4, write_quantised

    sizes = {"hidden_size": 64, "intermediate_size": 128}
    job = make_job(tiny_model("llama", "bf16", **sizes), {"train.max_steps": 1}, adapter=False)
    job.run(ranks=None)
    user = job.variant("user", {"adapter.init_from": job.adapter})
    for seed, status in (0, 0), (1, 2):
        copy = write_quantised(tiny_model("llama", "bf16", seed=seed, **sizes), job.folder / str(seed), Nf4())
        user.run("eval", {"model.path": copy}, status=status, ranks=2)
    job.run("merge", {"merge.dtype": "nf4", "data.eval": None}, ranks=None)
    user.run("eval", {"model.path": job.merged}, status=2, ranks=None)


def test_configs_are_compared_by_what_they_compute(tmp_path):
    job = make_job(tmp_path)
    job.run()
    half = copy_of_model(job, "half", lambda tensors: {k: v.astype("float16") for k, v in tensors.items()})
    config = json.loads((half / "config.json").read_text())
    theta = config.pop("rope_theta")
    for value, status in (theta, 0), (2 * theta, 2):
        respelt = {"rope_parameters": {"rope_type": "default", "rope_theta": value}, "eos_token_id": [1, 5]}
        (half / "config.json").write_text(json.dumps(config | respelt))
        job.run("eval", {"model.path": half}, status=status)


def test_a_run_stays_with_its_commit_when_the_branch_moves(tmp_path):
    job = make_job(tmp_path)
    whole = job.variant("whole")
    whole.run()
    repository = tmp_path / "hf/hub/models--acme--tiny"
    first, second = "1" * 40, "2" * 40
    shutil.copytree(job.settings["model.path"], repository / "snapshots" / first)
    other = copy_of_model(job, "other", lambda tensors: {name: 2 * value for name, value in tensors.items()})
    shutil.copytree(other, repository / "snapshots" / second)
    (repository / "refs").mkdir()
    job.settings["model.path"] = "acme/tiny"
    for commit, stop in (first, 4), (second, 8):
        (repository / "refs/main").write_text(commit)
        job.run(
            "train",
            {"train.stop_after_steps": stop},
            env={"HF_HUB_CACHE": tmp_path / "hf/hub", "HF_HUB_OFFLINE": 1},
        )
    assert job.column("loss") == whole.column("loss")
    config = json.loads((job.adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", first)


def test_every_byte_of_a_large_base_counts(tmp_path):
    """A tensor that the model does not use takes the file over 1 GiB, and is a hole in it."""
    job = make_job(tmp_path, {"data.eval": None})
    file = job.settings["model.path"] / "model.safetensors"
    contents = file.read_bytes()
    length = int.from_bytes(contents[:8], "little")
    header, data, extra = json.loads(contents[8 : 8 + length]), contents[8 + length :], 2**30
    header["unused"] = {"dtype": "U8", "shape": [extra], "data_offsets": [len(data), len(data) + extra]}
    text = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text + data)
        stream.truncate(stream.tell() + extra)
    job.run("train", {"train.stop_after_steps": 2}, ranks=2)
    job.run("train", {"train.stop_after_steps": 3})
    with file.open("r+b") as stream:
        stream.seek(-100_000, 2)
        stream.write(b"\1")
    assert "model.path: the contents have changed" in job.run(status=2).stderr


def test_keys_of_one_command_are_not_kept(tmp_path):
    job = make_job(tmp_path)
    job.run("train", {"train.stop_after_steps": 2})
    once = {ALLOW: ["optimizer", "data"], "merge.overwrite": True, "train.stop_after_steps": 4}
    said = job.run("train", once | {"optimizer.weight_decay": 0.1}).stderr
    assert "optimizer.weight_decay: was 0, now 0.1" in said
    saved = yaml.safe_load((job.output / "config.yaml").read_text())
    assert not {"allow_changes", "from"} & saved["checkpoint"].keys()
    assert "overwrite" not in saved["merge"]
    job.in_folder("train", {"optimizer.learning_rate": 0.5}, status=2)
    job.in_folder("train", {"data.train": job.settings["data.eval"]}, status=2)
    job.in_folder("train")
    assert job.summary()["finished"]
