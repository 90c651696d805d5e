"""`upcast import` itself, and runs of the configs that it writes."""

import json
from pathlib import Path

import pytest
import yaml
from harness.importing import AXOLOTL, TRL, InputError, Kind
from harness.launch import read_jsonl, run, write_jsonl
from harness.requirements import require_module

from upcast.importing.account import Account
from upcast.importing.reading import read_map

OFFLINE = {"HF_HUB_OFFLINE": 1}
TEMPLATE = (
    "{% for m in messages %}w7 {{ m.content }} "
    "{% if m.role == 'assistant' %}{{ eos_token }} {% endif %}{% endfor %}"
)


def upcast(folder, *words, status=0):
    return run(
        *words, ranks=None, cwd=folder, env=OFFLINE | {"UPCAST_CACHE": folder / "cache"}, status=status
    )


def save(folder, config):
    (folder / "theirs.yml").write_text(yaml.safe_dump(json.loads(json.dumps(config, default=str))))
    return "theirs.yml"


def words(number, count):
    return " ".join(f"w{10 + (7 * number + 3 * index) % 40}" for index in range(count))


def losses(output):
    return [line["loss"] for line in read_jsonl(output / "metrics.jsonl") if "loss" in line]


def test_the_config_goes_to_stdout_and_text_stays_text(tmp_path):
    odd = "a\nmodel: b\x1b[2J\u202e\u2028 #"
    config = TRL | {
        odd: 1,
        "run_name": odd,
        "eos_token": "1e3",
        "hub_token": "hf_secret",
        "env": {"A": "secret"},
    }
    result = upcast(tmp_path, "import", save(tmp_path, config), "--gpus", 2, "train.epochs=2")
    assert all(line.isprintable() for line in (result.stdout + result.stderr).split("\n"))
    assert "secret" not in result.stdout + result.stderr
    comments = [line.removeprefix("# ") for line in result.stdout.splitlines() if line.startswith("#")]
    assert sorted(comments) == sorted(result.stderr.splitlines())
    (tmp_path / "job.yaml").write_text(result.stdout)
    settings = upcast(tmp_path, "config", "job.yaml").json()
    expected = {
        "report.run_name": odd,
        "model.eos_token": "1e3",
        "train.global_batch_size": 16,
        "train.epochs": 2,
    }
    assert {key: settings[key] for key in expected} == expected


def test_no_file_is_overwritten(tmp_path):
    file = save(tmp_path, AXOLOTL | {"chat_template_jinja": TEMPLATE})
    template = Path(yaml.safe_load(upcast(tmp_path, "import", file).stdout)["data"]["chat_template"])
    assert (template.parent, template.read_text()) == (tmp_path, TEMPLATE)
    assert "theirs.yml: it exists" in upcast(tmp_path, "import", file, "-o", file, status=2).stderr
    template.write_text("mine")
    assert "never overwritten" in upcast(tmp_path, "import", file, "-o", "job.yaml", status=2).stderr
    assert template.read_text() == "mine"
    assert not (tmp_path / "job.yaml").exists()


def test_a_config_that_fails_the_check_says_so(tmp_path):
    result = upcast(tmp_path, "import", save(tmp_path, AXOLOTL | {"lora_dropout": 2}), status=2)
    for text in (result.stdout, result.stderr):
        assert "It fails `upcast config`: adapter.lora_dropout must be" in text


def test_a_hub_that_is_down_is_asked_once_for_each_file(hub, tmp_path):
    hub.down = True
    result = run("import", save(tmp_path, TRL), ranks=None, cwd=tmp_path)
    assert "cannot be read from here" in " ".join(result.stderr.split())
    assert len(hub.requests) == 2


def test_a_model_that_upcast_lacks(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "falcon"}')
    result = upcast(tmp_path, "import", save(tmp_path, AXOLOTL | {"base_model": tmp_path}), status=2)
    assert '"falcon", which is not' in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.yaml", b"\xef\xbb\xbfa: 1\r\nb: 1\r\n"),
        ("a.yaml", "a: 1\nb: 1\n".encode("utf-16")),
        ("a.yaml", b"---\n<<: {a: &one 1}\nb: *one\n"),
        ("a.JSON", b'\xef\xbb\xbf{\n\t"a": 1,\n\t"b": 1\n}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, contents):
    (file := tmp_path / name).write_bytes(contents)
    assert read_map(file, Account(file)) == {"a": 1, "b": 1}


@pytest.mark.parametrize(("name", "text"), [("a.yaml", "a: 1\na: 2"), ("a.json", '{"a": 1, "a": 2}')])
def test_the_last_of_a_repeated_key_counts(tmp_path, name, text):
    (file := tmp_path / name).write_text(text)
    account = Account(file)
    assert read_map(file, account) == {"a": 2}
    assert [(entry.kind, "'a' is repeated" in entry.text) for entry in account.entries] == [
        (Kind.ASSUMED, True)
    ]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "holds no settings"),
        (b"a: 1\n\tb: 2", "a.yaml:2 is not valid YAML"),
        (b"a: caf\xe9\n", "not UTF-8"),
        (b"a: !!python/name:print", "not valid YAML"),
        (b"a: &a [*a]", "32 levels"),
        (b"[" * 100_000, "32 levels"),
        (
            b"a0: &a0 [1]\n"
            + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(25)),
            "20,000",
        ),
        (b"#" * (2**20 + 1), "1 MiB"),
    ],
    ids=range(8),
)
def test_files_that_cannot_be_read(tmp_path, contents, message):
    (file := tmp_path / "a.yaml").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_map(file, Account(file))


def test_axolotls_config_trains(tiny_model, tmp_path):
    chats = [
        [{"from": "human", "value": words(n, 3)}, {"from": "gpt", "value": words(n + 1, 4)}]
        for n in range(16)
    ]
    write_jsonl(tmp_path / "chat.jsonl", [{"conversations": chat} for chat in chats])
    (tmp_path / "out").mkdir()
    (tmp_path / "out/adapter_model.safetensors").write_text("Axolotl's")
    config = {
        "base_model": tiny_model("llama", tokenizer=True),
        "datasets": [{"path": "chat.jsonl", "type": "chat_template", "field_messages": "conversations"}],
        "chat_template": "jinja",
        "chat_template_jinja": TEMPLATE,
        "adapter": "qlora",
        "load_in_4bit": True,
        "lora_target_modules": ["q_proj", "no_such_proj"],
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": "1e-3",
        "output_dir": "out",
    }
    (tmp_path / "jobs").mkdir()
    result = upcast(tmp_path, "import", save(tmp_path, config), "--output", "jobs/job.yaml", "--gpus=2")
    assert not result.stdout
    assert "leaves out 'no_such_proj'" in result.stderr
    upcast(tmp_path / "jobs", "train", "job.yaml")
    assert len(losses(tmp_path / "out-upcast")) == 2
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["adapter_model.safetensors"]


def test_llama_factorys_config_trains(tiny_model, tmp_path):
    (tmp_path / "data").mkdir()
    entry = {"file_name": "pairs.json", "ranking": True}
    entry["columns"] = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({"pairs": entry}))
    pairs = [
        {"instruction": words(n, 3), "chosen": words(n, 2), "rejected": words(n + 1, 2)} for n in range(8)
    ]
    (tmp_path / "data/pairs.json").write_text(json.dumps(pairs, indent=2))
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    config = {"model_name_or_path": tiny_model("llama", tokenizer=True), "stage": "dpo", "dataset": "pairs"}
    file = save(tmp_path, config | {"do_train": True, "per_device_train_batch_size": 4, "output_dir": "out"})
    (tmp_path / "job.yaml").write_text(
        upcast(tmp_path, "import", file, "data.chat_template=chat.jinja").stdout
    )
    upcast(tmp_path, "train", "job.yaml")
    assert len(losses(tmp_path / "out")) == 3 * 2
    assert losses(tmp_path / "out")[0] == pytest.approx(0.693147, abs=1e-5)


def test_trls_config_trains_as_it_does_in_trl(tiny_model, tmp_path, monkeypatch):
    """`trl sft` runs the same file. Its first update has a rate of 0, so its first checkpoint is its start.
    Upcast refuses to start from an adapter whose settings differ from the config's."""
    from harness.compare import GRAD_NORM_TOLERANCE, LOSS_TOLERANCE

    script = require_module("trl.scripts.sft")
    (tmp_path / "set").mkdir()
    records = [
        {"prompt": words(n, 1 + n % 4), "completion": f" {words(n + 1, 2 + n % 5)} "} for n in range(14)
    ]
    write_jsonl(tmp_path / "set/train.jsonl", records)
    config = {
        "model_name_or_path": tiny_model("llama", tokenizer=True),
        "dataset_name": tmp_path / "set",
        "output_dir": tmp_path / "out",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "use_peft": True,
        "lora_dropout": 0,
        "learning_rate": 1e-3,
        "save_steps": 1,
        "max_length": 8,
        "warmup_steps": 0.2,
        "weight_decay": 0.1,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": True,
    }
    file = save(tmp_path, config)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    script.main(*script.make_parser().parse_args_and_config(["--config", str(tmp_path / file)]))
    state = json.loads((tmp_path / "out/checkpoint-12/trainer_state.json").read_text())

    upcast(tmp_path, "import", file, "-o", "job.yaml")
    upcast(tmp_path, "train", "job.yaml", "adapter.init_from=out/checkpoint-1")
    updates = [line for line in read_jsonl(tmp_path / "out-upcast/metrics.jsonl") if "loss" in line]
    for name, tolerance in {
        "loss": LOSS_TOLERANCE,
        "grad_norm": GRAD_NORM_TOLERANCE,
        "learning_rate": 1e-6,
    }.items():
        expected = [line[name] for line in state["log_history"]]
        assert [line[name] for line in updates] == pytest.approx(expected, rel=tolerance), name
