"""That the data of an imported config is found, and is read as the other tool would read it."""

import json

import pytest
import yaml
from harness.hub import REPOSITORIES
from harness.importing import AXOLOTL, LLAMA_FACTORY, TRL, InputError, Kind
from harness.launch import run, write_jsonl

from upcast.data.judged_records import JudgedParser
from upcast.data.records import Pair, RecordParser, Text
from upcast.data.values import Notes

DIALOGUE = [("user", "Q"), ("assistant", "A")]
PAIR = [DIALOGUE, [("user", "Q"), ("assistant", "B")]]


def turns(role="role", content="content", roles=("user", "assistant"), texts="QA"):
    return [{role: who, content: text} for who, text in zip(roles, texts, strict=True)]


def as_read(result, record):
    """By Upcast's own parser, under the first source's settings."""
    source, objective = result.settings["data.train"][0], result.account.objective
    options = source.get("columns", {}), source.get("ignore", []), Notes()

    def plain(parsed):
        return (
            parsed
            if isinstance(parsed, Pair | Text)
            else [(turn.role, turn.content) for turn in parsed.turns]
        )

    if objective == "sft":
        return plain(RecordParser(*options).parse(record))
    return [plain(side) for side in JudgedParser(objective, *options).parse_judged(record).sides]


@pytest.mark.parametrize(
    ("rl", "entry", "record", "expected"),
    [
        (None, {"type": "alpaca"}, {"instruction": "Q", "output": "A", "system": "S", "label": 1}, DIALOGUE),
        (None, {"type": "summarizetldr"}, {"article": "Q", "summary": "A", "text": "T"}, DIALOGUE),
        (None, {"type": "completion", "field": "body"}, {"body": "T", "context": "C"}, Text("T")),
        (None, {"type": {"field_instruction": "q", "field_output": "a"}}, {"q": "Q", "a": "A"}, DIALOGUE),
        (
            None,
            {"type": "chat_template", "field_messages": "log", "drop_system_message": True}
            | {"message_property_mappings": {"role": "who", "content": "said"}},
            {"log": turns("who", "said", ("system", "human", "gpt"), "SQA"), "chosen": "x"},
            DIALOGUE,
        ),
        ("dpo", {"type": "chatml.prompt_pairs"}, {"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR),
        (
            "dpo",
            {"type": "llama3.ultra"},
            {"prompt": "Q", "chosen": turns(), "rejected": turns(texts="QB")},
            PAIR,
        ),
        (
            "dpo",
            {"type": "chatml.intel"},
            {"question": "Q", "prompt": "P", "chosen": "A", "rejected": "B"},
            PAIR,
        ),
        (
            "dpo",
            {
                "type": "chat_template.default",
                "field_messages": "log",
                "field_chosen": "c",
                "field_rejected": "r",
            },
            {"log": turns()[:1], "c": turns()[1], "r": turns(texts="QB")[1]},
            PAIR,
        ),
        (
            "dpo",
            {"type": {"field_prompt": "p", "field_chosen": "c", "field_rejected": "r"}},
            {"p": "Q", "c": "A", "r": "B"},
            [Pair("Q", "A"), Pair("Q", "B")],
        ),
        ("kto", {"type": "llama3.ultra"}, {"prompt": "Q", "completion": "A", "label": True}, [DIALOGUE]),
    ],
)
def test_axolotls_strategies(imported, tmp_path, rl, entry, record, expected):
    write_jsonl(tmp_path / "a.jsonl", [record])
    result = imported(AXOLOTL | {"rl": rl, "datasets": [{"path": "a.jsonl", **entry}]})
    assert as_read(result, record) == expected
    assert not result.said(Kind.OPEN) + result.said(Kind.UNSUPPORTED)


def describe(folder, **entries):
    folder.mkdir(exist_ok=True)
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    return LLAMA_FACTORY | {"dataset_dir": None, "dataset": ", ".join(entries)}


@pytest.mark.parametrize(
    ("stage", "entry", "record", "expected"),
    [
        ("sft", {}, {"instruction": "Q", "input": "", "output": "A", "history": [["x", "y"]]}, DIALOGUE),
        ("sft", {"columns": {"prompt": "q", "response": "a"}}, {"q": "Q", "a": "A", "input": "I"}, DIALOGUE),
        ("pt", {"columns": {"prompt": "content"}}, {"content": "T", "answer": "A"}, Text("T")),
        (
            "sft",
            {
                "formatting": "sharegpt",
                "columns": {"messages": "m"},
                "tags": {"role_tag": "r", "content_tag": "c"},
            },
            {"m": turns("r", "c")},
            DIALOGUE,
        ),
        (
            "dpo",
            {"ranking": True, "columns": {"prompt": "prompt", "chosen": "good", "rejected": "bad"}},
            {"prompt": "Q", "good": "A", "bad": "B"},
            PAIR,
        ),
        (
            "kto",
            {"formatting": "sharegpt", "columns": {"messages": "conversations", "kto_tag": "ok"}},
            {"conversations": turns("from", "value", ("human", "gpt")), "ok": False},
            [DIALOGUE],
        ),
    ],
)
def test_llama_factorys_descriptions(imported, tmp_path, stage, entry, record, expected):
    config = describe(tmp_path / "data", mine={"file_name": "a.json", **entry})
    (tmp_path / "data/a.json").write_text(json.dumps([record]))
    result = imported(config | {"stage": stage})
    assert as_read(result, record) == expected
    assert not result.said(Kind.OPEN) + result.said(Kind.UNSUPPORTED)


def test_llama_factorys_mixture_is_found_above_the_config(imported, tmp_path, monkeypatch):
    hub = {"hf_hub_url": "acme/set", "subset": "en", "split": "dev", "num_samples": 5}
    config = describe(tmp_path / "data", a={"file_name": "a"}, b=hub)
    (tmp_path / "data/a").mkdir()
    write_jsonl(tmp_path / "data/a/1.jsonl", [{"instruction": "Q", "output": "A"}])
    (tmp_path / "examples").mkdir()
    monkeypatch.chdir(tmp_path / "examples")
    mixing = {"max_samples": 9, "mix_strategy": "interleave_over", "interleave_probs": "0.75, 0.25"}
    assert imported(config | mixing, name="examples/a.yaml").settings["data.train"] == [
        {"path": str(tmp_path / "data/a/*"), "name": "a", "weight": 0.75, "limit": 9},
        {"path": "hf://datasets/acme/set?name=en&split=dev", "name": "b", "weight": 0.25, "limit": 5},
    ]
    assert "'c': it is not in" in imported(config | {"dataset": "c"}).said(Kind.OPEN)
    with pytest.raises(InputError, match="text alone"):
        imported(describe(tmp_path / "data", a={"file_name": "a", "columns": {"images": "i"}}))


@pytest.mark.parametrize(
    ("entry", "path", "limit"),
    [
        ({"split": "train[:100]", "revision": "refs/pr/1"}, "@refs%2Fpr%2F1?split=train", 100),
        ({"split": "train[:10%]+test", "name": "a&b"}, "?name=a%26b&split=train[:10%25]%2Btest", None),
        ({"data_files": "x/a.jsonl"}, "/x/a.jsonl", None),
    ],
)
def test_a_hub_id_becomes_an_address(imported, entry, path, limit):
    (source,) = imported(AXOLOTL | {"datasets": [{"path": "acme/set", **entry}]}).settings["data.train"]
    assert (source["path"], source.get("limit")) == (f"hf://datasets/acme/set{path}", limit)


def test_shares_and_counts_of_local_files_are_counted(imported, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "T"}] * 200)
    entries = [{"path": "a.jsonl", "split": "train[:10%]"}, {"path": "a.jsonl", "split": "train[:30]"}]
    settings = imported(AXOLOTL | {"datasets": entries, "val_set_size": 5}).settings
    assert [(each["name"], each["limit"]) for each in settings["data.train"]] == [("a", 20), ("a-2", 30)]
    assert settings["data.eval"] == 0.1
    later = imported(AXOLOTL | {"datasets": [{"path": "a.jsonl", "split": "train[50:]"}]})
    assert "only the first records" in later.said(Kind.OPEN)


def test_trls_mixture_takes_the_records_that_trl_takes(imported, tmp_path, monkeypatch):
    from harness.requirements import require_module

    trl = require_module("trl")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    entries = []
    for name, count, fraction in (("a", 30, 3), ("b", 50, 1)):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name, "context": "C"}] * count)
        entries.append(
            {"path": "json", "data_files": f"{name}.jsonl", "fraction": fraction, "columns": ["text"]}
        )
    taken = list(trl.get_dataset(trl.DatasetMixtureConfig(datasets=list(entries)))["train"]["text"])
    sources = imported(TRL | {"datasets": entries}).settings["data.train"]
    assert [each.get("limit", 30) for each in sources] == [taken.count("a"), taken.count("b")]
    assert [(each["weight"], each["ignore"]) for each in sources] == [(3, ["context"]), (1, ["context"])]


@pytest.mark.parametrize(
    ("record", "extra", "train_on"),
    [
        ({"messages": turns()}, {}, "all"),
        ({"messages": turns()}, {"assistant_only_loss": True}, "completion"),
        ({"prompt": "Q", "completion": "A"}, {}, "completion"),
        ({"prompt": "Q", "completion": "A"}, {"completion_only_loss": False}, "all"),
    ],
)
def test_what_trl_supervises_depends_on_the_records(imported, tmp_path, record, extra, train_on):
    (tmp_path / "set").mkdir()
    files = [str(write_jsonl(tmp_path / f"set/{split}.jsonl", [record])) for split in ("train", "test")]
    settings = imported(TRL | {"dataset_name": "set", "eval_strategy": "epoch"} | extra).settings
    assert [settings[f"data.{part}"][0]["path"] for part in ("train", "eval")] == files
    assert settings["data.train_on"] == train_on


def test_the_hub_is_asked_for_descriptions_and_not_for_data(hub, tmp_path, monkeypatch):
    card = "---\ndataset_info: {features: [{name: prompt}, {name: completion}, {name: label_source}]}\n---\n"
    files = {"README.md": card, "dataset_info.json": '{"a": {"hf_hub_url": "acme/set"}}', "train.jsonl": "{}"}
    monkeypatch.setitem(REPOSITORIES, "acme/described", {"main": files})

    def settings_of(config):
        (tmp_path / "a.json").write_text(json.dumps(config))
        result = run("import", tmp_path / "a.json", ranks=None, cwd=tmp_path)
        assert "cannot be read from here" not in " ".join(result.stderr.split())
        return yaml.safe_load(result.stdout)["data"]

    data = settings_of(TRL | {"dataset_name": "acme/described"})
    assert (data["train_on"], data["train"][0]["ignore"]) == ("completion", ["label_source"])
    data = settings_of(LLAMA_FACTORY | {"dataset_dir": "REMOTE:acme/described", "dataset": "a"})
    assert data["train"][0]["path"] == "hf://datasets/acme/set?split=train"
    assert sorted(hub.downloads) == ["README.md", "config.json", "dataset_info.json"]
