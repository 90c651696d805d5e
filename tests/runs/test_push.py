"""`upcast push`, against a stand-in for the Hub, and export.output."""

import json
import shutil

import pytest
import yaml
from harness.hub import TOKEN
from harness.launch import run
from harness.small_runs import make_job, snapshot, step_of
from harness.upload_hub import serve_uploads


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = make_job(tmp_path_factory.mktemp("trained"), {"merge.after_training": True})
    job.run()
    return job


@pytest.fixture
def copy(trained, tmp_path):
    """A run's folder that a test may change."""
    return shutil.copytree(trained.output, tmp_path / "run")


@pytest.fixture
def hub(hub, monkeypatch):
    with serve_uploads() as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        yield server


def push(*words, status=0, **options):
    result = run("push", *words, status=status, ranks=None, **options)
    assert "Traceback" not in result.stderr and TOKEN not in result.stderr
    return result


def front_matter(files):
    return yaml.safe_load(files["README.md"].decode().split("---\n")[1])


def test_an_adapter_goes_to_a_private_repository_and_nothing_else_does(trained, copy, hub):
    (copy / "adapter/customers.csv").write_text("private")
    (copy / "adapter/notes").mkdir()
    (copy / "adapter/notes/config.json").write_text("private")
    before = snapshot(copy)
    result = push(copy, "orders")

    repo = hub.repos["me/orders"]
    assert repo["private"] and "which is private" in result.stderr and "/me/orders/commit/" in result.stdout
    assert hub.commits == ["Upload the adapter of step 8, with Upcast"]
    files = repo["main"]
    assert sorted(files) == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    assert files["adapter_model.safetensors"] == (copy / "adapter/adapter_model.safetensors").read_bytes()
    assert b"| steps | `8` |" in files["README.md"] and front_matter(files)["library_name"] == "peft"
    assert "Left out, since Upcast did not write them: customers.csv, notes" in result.stderr
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "model"
    assert not any(trained.folder.name.encode() in contents for contents in files.values())
    assert snapshot(copy) == before


@pytest.mark.parametrize("user", ["someone", "trained"], ids=["base by path", "base by folder name"])
def test_the_base_gets_its_name_on_the_hub(trained, tmp_path, hub, user):
    run("export", trained.output, f"export.output={tmp_path / 'out'}", ranks=None, env={"USER": user})
    push(tmp_path / "out", "me/orders", "--base-model", "acme/tiny")
    files = hub.repos["me/orders"]["main"]
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "acme/tiny"
    assert front_matter(files)["base_model"] == "acme/tiny"
    code = files["README.md"].decode().split("```python\n")[1].split("```")[0]
    compile(code, "README.md", "exec")
    assert 'base_path, revision = huggingface_hub.snapshot_download("acme/tiny"), None' in code


def test_a_merge_gets_a_card_whose_code_loads_it(trained, tmp_path, hub, monkeypatch):
    push(
        trained.config,
        "me/orders",
        "--merged",
        "--public",
        "-m",
        "First <b>try</b>",
        "--base-model",
        "acme/tiny",
    )
    repo = hub.repos["me/orders"]
    assert not repo["private"] and hub.commits == ["First <b>try</b>"]
    files = repo["main"]
    card = files["README.md"].decode()
    written = {path.name: path.read_bytes() for path in trained.merged.iterdir() if path.name != ".upcast"}
    assert files == written | {"README.md": card.encode()}
    assert not any(trained.folder.name.encode() in contents for contents in files.values())
    assert front_matter(files) == {
        "base_model": "acme/tiny",
        "base_model_relation": "finetune",
        "library_name": "transformers",
        "tags": ["upcast"],
    }
    loss = json.loads(files["merge_report.json"])["losses"]["merged"]
    assert f"| This model | {loss:.6g} |" in card and "| adapter.r | `2` |" in card

    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(card.split("```python\n")[1].split("```")[0], names)
    assert type(names["model"]).__name__ == "LlamaForCausalLM"


def test_a_public_repository_is_written_only_on_request(trained, hub):
    hub.repos["me/open"] = {"private": False, "main": {}}
    assert "me/open is public. Add --public" in push(trained.output, "me/open", status=2).stderr
    assert not hub.objects and not hub.commits
    push(trained.output, "me/open", "--public")
    assert "adapter_config.json" in hub.repos["me/open"]["main"]

    hub.repos["me/closed"] = {"private": True, "main": {}}
    push(trained.output, "me/closed", "--public")
    assert not hub.repos["me/closed"]["private"]


def test_files_of_the_model_before_are_removed_and_others_stay(trained, hub):
    others = {".gitattributes": b"", "LICENSE": b"", "q8.gguf": b"", "models/old/model.safetensors": b""}
    old = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "chat_template.jinja"]
    files = others | dict.fromkeys([*old, "adapter_config.json", "adapter_model.safetensors"], b"old")
    hub.repos["me/orders"] = {"private": True, "main": files}
    assert "holds a whole model" in push(trained.output, "me/orders", status=2).stderr
    assert not hub.commits

    assert "chat_template.jinja" in push(trained.merged, "me/orders").stderr
    assert set(files) == {*others, "README.md", *(path.name for path in trained.merged.glob("[!.]*"))}
    merge = dict(files)
    push(trained.output, "me/orders", "--revision", "lora/v1")
    branch = hub.repos["me/orders"]["lora/v1"]
    assert set(branch) == {*others, "README.md", "adapter_config.json", "adapter_model.safetensors"}
    assert files == merge and len(hub.commits) == 2


def test_a_stale_output_is_refused(copy, hub):
    run("train", copy, "checkpoint.from=4", "train.stop_after_steps=6", ranks=None)
    for words in ([copy, "me/orders", "--merged"], [copy / "merged", "me/orders"]):
        message = push(*words, status=2).stderr
        assert "stale: the run's result is step 6" in message and f"`upcast merge {copy}`" in message
    assert not hub.requests
    assert "has not finished" in push(copy / "merged", "me/orders", "--allow-stale").stderr
    assert hub.commits == ["Upload the merge of step 8, with Upcast"]


def test_edits_are_uploaded_and_damage_is_refused(copy, hub):
    merged = copy / "merged"
    config = json.dumps(json.loads((merged / "config.json").read_text()) | {"eos_token_id": 3})
    (merged / "config.json").write_text(config)
    (merged / "README.md").write_text("\ufeff---\r\nlicense: mit\r\n---\r\nMy card")
    assert "with your edits: config.json" in push(merged, "me/orders").stderr
    files = hub.repos["me/orders"]["main"]
    assert (
        files["config.json"] == config.encode() and files["README.md"] == b"---\nlicense: mit\n---\nMy card"
    )

    (merged / "README.md").write_text("My card", encoding="utf-16")
    assert "README.md is not UTF-8" in push(merged, "me/orders", status=2).stderr
    (merged / "config.json").write_text(config[:-9])
    (merged / "merge_report.json").unlink()
    (merged / "model.safetensors").write_bytes((merged / "model.safetensors").read_bytes()[:-4] + b"oops")
    message = push(merged, "me/orders", status=2).stderr
    assert "not whole: config.json would not load" in message
    assert "merge_report.json is missing; model.safetensors has changed" in message
    (merged / ".upcast").unlink()
    (merged / "merge_report.json").write_text('{"step": 8}')  # as the previous release left a merge
    assert "merge.overwrite=true" in push(merged, "me/orders", status=2).stderr
    assert len(hub.commits) == 1


def test_bad_requests_are_refused_before_the_hub_is_asked(trained, copy, hub):
    shutil.rmtree(copy / "merged")
    for words, expected in [
        ([copy, "me/a", "--merged"], "holds no merge"),
        ([copy / "adapter", "me/a", "--merged"], "holds an adapter"),
        ([copy / "checkpoints", "me/a"], "is not a run, nor an adapter"),
        ([copy / "nothing", "me/a"], "nothing"),
        ([trained.config, "me/a", "sweep.adapter.r=[2,4]"], "is a sweep"),
        ([copy, "me/a b\x1b[2J"], r"'me/a b\x1b[2J' is not a name"),
        ([copy, "me/a", "merged"], "neither an option nor a setting"),
        ([copy], "REPO_ID"),
    ]:
        assert expected in push(*words, status=2).stderr
    assert "hf auth login" in push(copy, "me/a", status=2, env={"HF_TOKEN": ""}).stderr
    assert "HF_HUB_OFFLINE" in push(copy, "me/a", status=2, env={"HF_HUB_OFFLINE": 1}).stderr
    listing = push(copy, "me/a", "--dry-run").stdout.split()
    assert listing == ["README.md", "adapter_config.json", "adapter_model.safetensors"]
    assert "upcast push runs/quickstart" in push("--help").stdout
    assert not hub.requests


def test_the_hubs_refusals_are_explained(trained, hub):
    assert "hf auth login" in push(trained.output, "me/a", status=2, env={"HF_TOKEN": "hf_expired"}).stderr
    assert "does not let you write to other/a" in push(trained.output, "other/a", status=2).stderr
    hub.down = True
    assert "status 503" in push(trained.output, "me/a", status=1).stderr
    assert not hub.repos


def test_export_output_names_the_adapters_folder(tmp_path, hub):
    job = make_job(tmp_path, {"export.output": tmp_path / "release"})
    job.run()
    assert step_of(tmp_path / "release") == 8 and not job.adapter.exists()
    push(job.output, "me/orders")
    weights = (tmp_path / "release/adapter_model.safetensors").read_bytes()
    assert hub.repos["me/orders"]["main"]["adapter_model.safetensors"] == weights

    job.in_folder("export", {"checkpoint.from": 4})
    assert step_of(tmp_path / "release") == 4 and not job.adapter.exists()
    assert "stale" in push(job.config, "me/orders", status=2).stderr
    job.run("export", {"export.output": tmp_path / "other"})
    assert step_of(tmp_path / "other") == 8 and not job.adapter.exists()
