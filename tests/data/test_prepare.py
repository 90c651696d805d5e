"""`upcast prepare` and the cache, through the program."""

import contextlib
import json
import re
import subprocess
import sys

import h5py
import pytest
from harness.launch import ROOT, Job, write_jsonl
from harness.requirements import require_hub_model, require_module
from harness.text import CHAT_MODEL, read_examples

ORDERS = ROOT / "configs" / "data"
NO_PYTHON = {"UPCAST_PYTHON": "/nonexistent/python"}


@pytest.fixture
def job(tmp_path):
    model = require_hub_model(CHAT_MODEL, weights=False)
    return Job(tmp_path, {"model.path": model, "data.train": ORDERS / "orders-eval.jsonl"})


def prepare(job, overrides=None, **options):
    return job.run("prepare", overrides, **({"ranks": None} | options))


def stores(result):
    return [read_examples(path) for path in re.findall(r"store: (.*)", result.stdout)]


def test_it_shows_the_same_from_the_cache_without_python(job):
    long = " word" * 30
    pairs = [("Hi\n", "there\x1b[2J"), ("a", long), (long, " b")]
    data = write_jsonl(job.folder / "a.jsonl", [{"prompt": p, "completion": c} for p, c in pairs])
    job.settings |= {"data.train": data, "data.max_length": 16, "data.overlong": "truncate"}
    shown = prepare(job, ranks=2).stdout
    assert shown.count("data.train: 2 examples") == 1
    assert f"1 of 3 records truncated to data.max_length 16 (first at {data}:2)" in shown
    assert re.search(rf"1 of 3 records dropped because .* the whole answer \(first at {data}:3\)", shown)
    assert re.search(r"- 16 +#+ 1\n", shown)
    assert r"Hi\n[[there\x1b[2J<|im_end|>]]" in shown

    moved = data.rename(job.folder / "b.jsonl")
    assert prepare(job, {"data.train": moved}, env=NO_PYTHON).stdout == shown.replace("a.jsonl", "b.jsonl")
    write_jsonl(moved, [{"text": "Changed."}])
    assert "UPCAST_PYTHON" in prepare(job, {"data.train": moved}, env=NO_PYTHON, status=1).stderr


def test_it_shows_both_sides_of_a_pair_and_counts_the_identical_ones(job):
    sides = [(" yes", " no"), (" so", " so"), (" word" * 9, " word" * 10)]
    data = write_jsonl(
        job.folder / "a.jsonl", [{"prompt": "Is it", "chosen": c, "rejected": r} for c, r in sides]
    )
    job.settings |= {"objective.type": "dpo", "data.train": data, "data.max_length": 8}
    shown = prepare(job).stdout
    assert "data.train: 3 pairs, 26 tokens, 20 supervised" in shown
    assert f"1 of 3 records kept although chosen and rejected are identical (first at {data}:2)" in shown
    assert f"data.max_length 8 makes chosen and rejected identical (first at {data}:3)" in shown
    assert re.search(r"prompt: +Is it\n +chosen: +\[\[ yes<.im_end.>]]\n +rejected: +\[\[ no<", shown)
    assert (
        "data.train_on=all is for objective.type=sft"
        in prepare(job, {"data.train_on": "all"}, status=2).stderr
    )


def test_it_counts_classes_and_warns_of_an_imbalance(job):
    records = [{"prompt_ids": [5], "completion_ids": [6 + n], "label": n == 0} for n in range(4)]
    job.settings |= {"objective.type": "kto", "data.train": write_jsonl(job.folder / "a.jsonl", records)}
    result = prepare(job)
    assert "by class, undesirable: 3, desirable: 1" in result.stdout
    assert "Set objective.desirable_weight between 3 and 4" in result.stdout
    assert "desirable_weight" not in prepare(job, {"objective.desirable_weight": 3.5}, env=NO_PYTHON).stdout
    with h5py.File(re.search(r"store: (.*)", result.stdout)[1], locking=False) as store:
        assert store.attrs["max_length"] == 8192

    data = write_jsonl(
        job.folder / "b.jsonl", [{"input_ids": [5, label], "label": label} for label in (2, 1, 2)]
    )
    shown = prepare(job, {"objective.type": "classify", "data.train": data}).stdout
    assert "by class, 0: 0, 1: 1, 2: 2" in shown and "which the model cannot learn: 0\n" in shown
    assert re.search(r"text: +5 2\n +label: +2\n", shown)


def test_a_long_answer_stays_whole_and_a_long_text_goes_in_windows(job):
    records = [{"question": "Count.", "answer": " word" * 3005}, {"text": " word" * 3005}]
    (examples,) = stores(prepare(job, {"data.train": write_jsonl(job.folder / "a.jsonl", records)}))
    assert len(examples[0].ids) > 3005 and 2 in examples[0].labels
    assert [len(example.ids) for example in examples[1:]] == [2048, 959]
    records = [{"question": "Count.", "answer": " word" * 9000}]
    stderr = prepare(job, {"data.train": write_jsonl(job.folder / "a.jsonl", records)}, status=2).stderr
    assert "1 of 1 answers would lose their end to the model's 8192 positions" in stderr


def test_training_reports_truncation_from_a_cached_store(make_job):
    records = [{"input_ids": list(range(5, 25))}]
    job = make_job("llama", {"data.max_length": 8, "data.eval": None, "train.max_steps": 1}, False, records)
    prepare(job)
    assert job.run(ranks=2, env=NO_PYTHON).stderr.count("1 of 1 records truncated to data.max_length 8") == 1


@pytest.mark.parametrize(
    ("ending", "status", "ranks"),
    [("kill -USR1 $$", 75, 2), ("exit 143", 75, None), ("kill -KILL $$", 1, None)],
)
def test_a_stop_signal_while_tokenizing_asks_for_another_run(make_job, ending, status, ranks):
    job = make_job("llama", {"data.eval": None}, False, [{"input_ids": [5, 6]}])
    python = job.folder / "python"
    python.write_text(f"#!/bin/sh\n{ending}\n")
    python.chmod(0o755)
    empty_cache = {"cache_dir": job.folder / "empty"}
    job.run(overrides=empty_cache, ranks=ranks, env={"UPCAST_PYTHON": python}, status=status)


def test_prompts_longer_than_the_limit_are_an_error(job):
    stderr = prepare(job, {"data.max_length": 16}, status=2).stderr
    assert re.search(r"no supervised token: 16 of 16 records dropped.*Raise data\.max_length", stderr)


def test_a_bad_record_is_one_message_and_leaves_no_store(job):
    data = write_jsonl(job.folder / "a.jsonl", [{"text": "a"}, {"prompt": "a", "completion": None}])
    stderr = prepare(job, {"data.train": data}, ranks=2, status=2).stderr
    assert stderr.count(f"{data}:2: the field 'completion' is null") == 1
    assert "Traceback" not in stderr
    assert not list((job.folder / "cache" / "stores").iterdir())


def test_globs_and_a_held_out_fraction_use_every_record_once_in_order(job):
    for part in (2, 0, 1):
        write_jsonl(
            job.folder / f"part-{part}.jsonl", [{"input_ids": [1, 200 * part + n]} for n in range(200)]
        )
    write_jsonl(job.folder / "[last].jsonl", [{"input_ids": [1, 600]}])
    files = [job.folder / "part-*.jsonl", job.folder / "[last].jsonl"]
    result = prepare(job, {"data.train": files, "data.eval": 0.1})
    train, held_out = ([example.ids[1] for example in store] for store in stores(result))
    assert len(held_out) == 60
    assert {number // 200 for number in held_out} >= {0, 1, 2}
    assert train == [number for number in range(601) if number not in held_out]


def test_jobs_can_share_a_cache(job):
    jobs = [job.variant(f"job-{n}") for n in range(3)]
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(each.start("prepare", ranks=None)) for each in jobs]
        assert len({process.wait().stdout for process in running}) == 1
    assert len(list((job.folder / "cache").glob("*/*"))) == 2  # one tokenizer and one store


def test_a_configured_template_is_saved_with_its_stop_token(job):
    template = "{% for m in messages %}{{ m.content }}<|stop|>{% endfor %}"
    (job.folder / "chat.jinja").write_text(template)
    shown = prepare(job, {"data.chat_template": "chat.jinja", "model.new_tokens": ["<|stop|>"]}).stdout
    assert "49153 tokens, 1 of them new" in shown
    assert "}<|stop|>]]" in shown
    folder = job.folder / re.search(r"files: (.*)", shown)[1]
    assert (folder / "chat_template.jinja").read_text() == template
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [49152, 2]


def test_the_quickstart_data_is_what_its_generator_writes(tmp_path):
    subprocess.run([sys.executable, ORDERS / "make_orders.py", tmp_path], check=True)
    made = {file.name: file.read_text() for file in tmp_path.iterdir()}
    shipped = {
        file.name: file.read_text() for ending in ("jsonl", "csv") for file in ORDERS.glob(f"*.{ending}")
    }
    assert made == shipped != {}


def test_the_merged_model_stops_at_the_end_token_of_a_configured_template(make_job, tiny_model):
    turns = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}]
    settings = {
        "data.eval": None,
        "train.max_steps": 1,
        "model.new_tokens": ["<stop>"],
        "merge.after_training": True,
    }
    job = make_job(tiny_model("llama", tokenizer=True), settings, False, [{"messages": turns}])
    (job.folder / "chat.jinja").write_text("{% for m in messages %}{{ m.content }} <stop>{% endfor %}")
    job.run(overrides={"data.chat_template": "chat.jinja"}, ranks=None)

    transformers = require_module("transformers")
    for folder in (job.adapter, job.merged):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        stop = len(tokenizer) - 1
        assert tokenizer.apply_chat_template(turns)["input_ids"] == [5, 6, stop, 7, stop]
    assert (
        stop in transformers.AutoModelForCausalLM.from_pretrained(job.merged).generation_config.eos_token_id
    )
