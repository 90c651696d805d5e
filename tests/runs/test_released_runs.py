"""Runs that a released program stopped go on, and every command reads them."""

import json
import shutil

import numpy
import pytest
import safetensors.numpy
import tokenizers
from harness import released_runs
from harness.compare import GRAD_NORM_TOLERANCE, LOSS_TOLERANCE, NARROW_TOLERANCES
from harness.launch import read_jsonl, run, write_jsonl
from harness.released_runs import END, NEW_TOKENS, RECIPES, STOP, TRAINED_TEMPLATE, VOCABULARY
from harness.small_runs import remedy
from harness.text import read_examples

RELEASE = "00b3dbf"
CHOSEN = f"Using the checkpoint of step {STOP}"


class Released:
    def __init__(self, name, folder):
        self.job, self.recorded = released_runs.restore(RELEASE, name, folder)
        self.ranks = RECIPES[name].ranks
        self.was_extended = RECIPES[name].first_end != END
        self.loss_tolerance, self.norm_tolerance = NARROW_TOLERANCES.get(
            self.job.settings["precision.compute"], (LOSS_TOLERANCE, GRAD_NORM_TOLERANCE)
        )
        self.eval_losses = {int(step): loss for step, loss in self.recorded["eval_loss"].items()}

    def run(self, verb, overrides=None, **options):
        return run(verb, self.job.output, overrides=overrides, **({"ranks": None} | options))

    def near(self, losses):
        return pytest.approx(losses, rel=self.loss_tolerance)

    def assert_resumed(self, result):
        job, recorded = self.job, self.recorded
        assert f"Resuming from step {STOP}" in result.stderr
        assert job.summary()["finished"]
        assert job.column("step") == list(range(1, END + 1))
        assert job.column("loss")[:STOP] == recorded["loss"][:STOP]
        assert job.column("loss") == self.near(recorded["loss"])
        assert job.column("grad_norm") == pytest.approx(recorded["grad_norm"], rel=self.norm_tolerance)
        assert job.column("learning_rate") == pytest.approx(recorded["learning_rate"], rel=1e-12)
        assert job.column("loss_scale") == recorded["loss_scale"]
        assert job.column("tokens") == recorded["tokens"]
        assert job.summary()["tokens"] == sum(recorded["tokens"])
        assert job.eval_losses() == self.near(self.eval_losses)


@pytest.fixture(params=RECIPES)
def released(request, tmp_path):
    return Released(request.param, tmp_path)


def test_it_resumes_from_its_folder(released):
    released.assert_resumed(released.run("train", ranks=released.ranks))


@pytest.mark.quick
def test_it_resumes_from_its_resolved_config(released):
    config = released.job.output / "config.yaml"
    released.assert_resumed(run("train", config, ranks=None))


def test_it_resumes_from_its_job_file_on_other_ranks(released):
    extension = {"train.max_steps": END} if released.was_extended else {}
    ranks = 2 if released.ranks == 1 else None
    released.assert_resumed(run("train", released.job.config, overrides=extension, ranks=ranks))


@pytest.mark.parametrize(("size", "ranks"), [(2, 4), (3, 3)])
def test_its_experts_resume_on_ranks_that_divide_them(tmp_path, size, ranks):
    released = Released("fp8-experts", tmp_path)
    released.assert_resumed(released.run("train", {"parallel.expert_size": size}, ranks=ranks))
    assert released.job.summary()["expert_size"] == size


def test_its_saved_base_replaces_the_model(tmp_path):
    released = Released("nf4-adam8", tmp_path)
    shutil.rmtree(tmp_path / "model")
    released.assert_resumed(released.run("train"))


def with_fields_that_the_release_passed_over(tmp_path, edit):
    released = Released("chat-dora", tmp_path)
    file = released.job.settings["data.train"]
    records = read_jsonl(file)
    edit(records[0])
    write_jsonl(file, records)
    return released


def test_corrected_tokens_are_refused_as_such_and_can_be_allowed(tmp_path):
    released = with_fields_that_the_release_passed_over(
        tmp_path, lambda r: r["messages"][-1].update(train=False)
    )
    message = released.run("train", status=2).stderr
    assert "this release has corrected how these records are read" in message
    run("train", released.job.output, *remedy(message), ranks=None)
    assert released.job.summary()["finished"]


def test_it_resumes_on_the_same_tokens_once_a_refused_field_is_ignored(tmp_path):
    released = with_fields_that_the_release_passed_over(tmp_path, lambda record: record.update(label=True))
    assert "data.ignore" in released.run("train", status=2).stderr
    released.assert_resumed(released.run("train", {"data.ignore": ["label"]}))


def read_adapter(folder):
    tensors = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    return tensors, json.loads((folder / "adapter_config.json").read_text())


def check_inspect(released):
    assert released.job.checkpoint(STOP).name in released.run("inspect").stdout
    file = released.job.checkpoint(STOP) / "rank-00000.h5"
    intact = file.read_bytes()
    file.write_bytes(intact[:-1] + bytes([intact[-1] ^ 1]))
    released.run("inspect", status=2)
    file.write_bytes(intact)


def check_plan(released):
    """The estimate has the sizes that the run had."""
    rows = [line.split() for line in released.run("plan", ranks=released.ranks).stdout.splitlines()]
    planned = {row[0]: int(row[-1]) for row in rows if row and row[-1].isdigit()}
    held = {row["part"]: row["bytes_per_rank"] for row in released.job.summary()["precision"]}
    for part in "adapter", "gradients", "moments":
        assert planned[part] == held[part]


def check_prepare(released):
    """The store holds the tokens of one epoch, which is three updates."""
    released.run("prepare")
    stores = released.job.settings["cache_dir"].glob("stores/*/examples.h5")
    seq2seq = "is_encoder_decoder" in (released.job.folder / "model/config.json").read_text()
    tokens = [
        sum(len(each.ids) + seq2seq * len(each.labels) for each in read_examples(store)) for store in stores
    ]
    assert sum(released.recorded["tokens"][:3]) in tokens


def check_eval(released):
    result = released.run("eval")
    assert CHOSEN in result.stderr
    assert result.json()["step"] == STOP
    assert result.json()["eval_loss"] == released.near(released.eval_losses[STOP])


def check_export(released):
    adapter = released.job.adapter
    old_tensors, old_config = read_adapter(adapter)
    (adapter / "adapter_model.safetensors").write_bytes(b"")
    (adapter / "adapter_config.json").write_text("{}")
    assert CHOSEN in released.run("export").stderr
    tensors, config = read_adapter(adapter)
    assert tensors.keys() == old_tensors.keys()
    for name, tensor in tensors.items():
        numpy.testing.assert_array_equal(tensor, old_tensors[name], strict=True)
    del old_config["base_model_name_or_path"], old_config["peft_version"]
    assert {key: config[key] for key in old_config} == old_config


def check_merge(released):
    job = released.job
    assert CHOSEN in released.run("merge", {"merge.dtype": "fp32", "merge.overwrite": True}).stderr
    losses = json.loads((job.merged / "merge_report.json").read_text())["losses"]
    assert [losses["adapted"], losses["merged"]] == released.near([released.eval_losses[STOP]] * 2)
    assert losses["base"] != released.near(released.eval_losses[STOP])
    if "model.new_tokens" in job.settings:
        assert (job.merged / "chat_template.jinja").read_text() == TRAINED_TEMPLATE
        tokenizer = tokenizers.Tokenizer.from_file(str(job.merged / "tokenizer.json"))
        assert tokenizer.encode(" ".join(NEW_TOKENS)).ids == [VOCABULARY, VOCABULARY + 1]
        weights = safetensors.numpy.load_file(job.merged / "model.safetensors")
        trained, _ = read_adapter(job.adapter)
        for table in "model.embed_tokens", "lm_head":
            rows = trained[f"base_model.model.{table}.token_adapter.trainable_tokens_delta"]
            numpy.testing.assert_allclose(weights[f"{table}.weight"][VOCABULARY:], rows, atol=1e-7)


def test_every_other_command_reads_it(released):
    for check in check_inspect, check_plan, check_prepare, check_eval, check_export, check_merge:
        check(released)
