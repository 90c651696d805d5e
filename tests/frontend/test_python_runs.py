"""`upcast.train` and its Run give what the command line gives."""

import html
import json
import pickle
import re
import stat
from pathlib import Path

import pytest
from harness import launch, small_runs
from harness.requirements import require_module
from harness.small_runs import as_dialogue, counting

import upcast


def losses(run):
    return [record["loss"] for record in run.metrics if "loss" in record]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Trained by the command line."""
    job = small_runs.make_job(tmp_path_factory.mktemp("job"), {"train.max_steps": 6})
    job.run()
    return job


def test_a_file_trains_as_on_the_command_line(job, tmp_path, capsys):
    run = upcast.train(job.config, output="mine")
    assert run.folder == tmp_path / "mine"
    assert run.metrics == launch.read_jsonl(tmp_path / "mine/metrics.jsonl")
    assert losses(run) == job.column("loss")
    assert run.summary["finished"] and run.config["train.max_steps"] == 6 and not run.members

    printed, log = capsys.readouterr()
    assert re.findall(r"^step (\d)/6  loss", log, re.M) == list("123456")
    assert printed == "" and not re.search("[\r\x1b]", log)


def test_records_resume_on_other_ranks_and_from_the_command_line(config, job, tmp_path):
    run = upcast.train(config, train={"stop_after_steps": 2})
    assert (len(losses(run)), run.summary["finished"]) == (2, False)
    kept = sorted((run.folder / "inputs").iterdir())
    assert [stat.S_IMODE(file.stat().st_mode) for file in kept] == [0o600, 0o600]

    first = run.metrics
    assert upcast.train(config, ranks=2, train__stop_after_steps=4).folder == run.folder
    assert run.summary["ranks"] == 2 and run.metrics[:3] == first[:3]
    assert sorted((run.folder / "inputs").iterdir()) == kept

    moved = run.folder.rename(tmp_path / "moved")
    launch.run("train", moved, ranks=None, cwd="/")
    assert losses(upcast.Run(moved)) == pytest.approx(job.column("loss"), abs=1e-5)


def test_dicts_that_differ_get_runs_of_their_own(config, job):
    faster = upcast.train(config, optimizer={"learning_rate": 0.02})
    plain = upcast.train(config)
    other_data = upcast.train(config, data={"train": counting(2, 24)})
    assert len({faster.folder, plain.folder, other_data.folder}) == 3
    assert losses(plain) == job.column("loss") != losses(faster)

    before = small_runs.snapshot(plain.folder / "inputs")
    with pytest.raises(upcast.InputError, match=r"data\.train: the contents have changed"):
        upcast.train(plain, data={"train": counting(2, 24)})
    assert small_runs.snapshot(plain.folder / "inputs") == before


def test_a_dataset_trains_on_the_rows_that_it_shows(config):
    datasets = require_module("datasets")
    records = [record | {"labels": [5] * len(record["input_ids"])} for record in counting(3, 60)]
    whole = datasets.Dataset.from_list(records)
    chosen = whole.shuffle(seed=1).filter(lambda row: len(row["input_ids"]) > 5).select(range(1, 17))
    shown = [{"input_ids": row["input_ids"]} for row in chosen]
    expected = losses(upcast.train(config, data__train=shown))

    formatted = chosen.with_format("numpy", columns=["input_ids"])
    assert losses(upcast.train(config, data__train=formatted)) == expected
    assert formatted.format["type"] == "numpy"
    transformed = chosen.with_transform(lambda batch: {"input_ids": batch["input_ids"]})
    assert losses(upcast.train(config, data__train=[{"path": transformed}])) == expected

    for data, remedy in [
        (datasets.DatasetDict(train=whole), "splits, which are 'train'"),
        (whole.to_iterable_dataset(), "dataset.take"),
        (whole.to_pandas(), "from_pandas"),
        (whole.select([]), "no (records|examples)"),
    ]:
        with pytest.raises(upcast.InputError, match=remedy):
            upcast.train(config, data__train=data)


def test_a_class_label_names_the_classes(config):
    datasets = require_module("datasets")
    records = [record | {"label": index % 2} for index, record in enumerate(counting(0, 8))]
    data = datasets.Dataset.from_list(records).cast_column(
        "label", datasets.ClassLabel(names=["spam", "ham"])
    )
    data = data.shuffle(seed=0)
    run = upcast.train(config, data={"train": data, "eval": data}, objective__type="classify")
    assert [name for name in run.metrics[0] if name.startswith("eval_f1/")] == ["eval_f1/spam", "eval_f1/ham"]


def test_prompts_of_every_form_get_the_commands_answers(config, tmp_path):
    datasets = require_module("datasets")
    dialogues = [as_dialogue(record)["messages"] for record in counting(0, 24)]
    table = [{"asked": asked["content"], "said": said["content"]} for asked, said in dialogues]
    columns = {"question": "asked", "answer": "said"}
    run = upcast.train(config, data={"train": table, "eval": None, "columns": columns})

    texts = ["w6 w7", "w20 w21 w22"]
    file = launch.write_jsonl(tmp_path / "prompts.jsonl", [{"asked": text, "said": "w9"} for text in texts])
    overrides = {"generate.prompts": file, "generate.max_new_tokens": 5}
    printed = launch.run("generate", run.folder, overrides=overrides, ranks=None).stdout
    expected = [json.loads(line) for line in printed.splitlines()]
    assert expected[0]["ids"] != expected[1]["ids"]

    def generate(prompts, **keywords):
        return run.generate(prompts, max_new_tokens=5, **keywords)

    def fields(*answers):
        return [{"ids": answer.ids, "finish": answer.finish, "text": answer} for answer in answers]

    messages = [{"role": "user", "content": texts[1]}]
    answer = generate(texts[0])
    assert fields(pickle.loads(pickle.dumps(answer)), generate(messages)) == expected
    assert fields(*generate([texts[0], messages], ranks=2)) == expected
    assert fields(*generate(datasets.Dataset.from_dict({"asked": texts}))) == expected
    assert generate([]) == []
    with pytest.raises(upcast.InputError, match="A prompt is a string"):
        generate([6, 7])


def test_a_string_is_continued_by_a_run_that_trained_without_the_template(config):
    records = [{"prompt": f"w{first} w{first + 1}", "completion": f" w{first + 2}"} for first in range(6, 28)]
    run = upcast.train(config, data={"train": records, "eval": None})
    prompts = ["w6 w7", {"prompt": "w6 w7"}, {"question": "w6 w7"}]
    string, plain, templated = (answer.ids for answer in run.generate(prompts, max_new_tokens=8))
    assert string == plain != templated


def test_an_existing_run_evaluates_merges_and_exports(job, tmp_path):
    run = upcast.Run(job.output)
    assert run.evaluate()["eval_loss"] == pytest.approx(job.eval_losses()[6])
    assert run.evaluate(counting(1, 6)[:1])["eval_tokens"] == len(counting(1, 6)[0]["input_ids"]) - 1

    assert run.merge() == job.merged and small_runs.step_of(job.merged) == 6
    assert run.merge("half", dtype="bf16", checkpoint__from=4) == tmp_path / "half"
    assert small_runs.step_of(tmp_path / "half") == 4
    assert "bfloat16" in (tmp_path / "half/config.json").read_text()
    assert small_runs.step_of(run.export("early", checkpoint={"from": 2})) == 2

    page = Path(run.report).read_text()
    frame = re.fullmatch(
        r'<iframe [^<>]* sandbox [^<>]* srcdoc="([^"<>]*)"></iframe>', run.report._repr_html_()
    )
    assert html.unescape(frame[1]).endswith(page)
    with pytest.raises(upcast.InputError, match="not a run's folder"):
        upcast.Run(tmp_path / "half")


def test_push_is_public_only_when_told(job, tmp_path, monkeypatch):
    program = tmp_path / "echo"
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("UPCAST_PROGRAM", str(program))
    run = upcast.Run(job.output)
    assert run.push("me/a").split("\n") == ["push", str(job.output), "me/a"]
    words = run.push("me/a", merged=True, public=True, base_model="a b", dry_run=False).split("\n")
    assert words[3:] == ["--merged", "--public", "--base-model=a b"]


def test_the_example_of_the_manual(tmp_path):
    job = small_runs.make_job(tmp_path, {"train.max_steps": None}, chat=True)
    job.config.write_text(json.dumps(job.settings, default=str))
    code = re.search(r"```python\n(.*?)```", (launch.ROOT / "docs/python.md").read_text(), re.S)[1]
    exec(code.replace("Please send two chairs to Oslo.", "w6 w7"), {})  # this model has other words
    assert (job.summary()["ranks"], small_runs.step_of(job.merged)) == (2, 18)


def test_a_sweep_has_members_and_survives_one_that_fails(config, job, capsys):
    with pytest.raises(upcast.NumericalError, match=r"^1 of the sweep's 2 members") as failure:
        upcast.train(config, sweep={"optimizer.learning_rate": [0.005, 1e30]})
    assert "error: [learning_rate-1e+30]" in capsys.readouterr().err
    sweep = failure.value.run
    assert losses(sweep.members["learning_rate-0.005"]) == pytest.approx(job.column("loss"), abs=1e-5)
    assert sweep.report.path.name == "compare.html"
    with pytest.raises(upcast.InputError, match=r"members\['learning_rate-0.005'\]"):
        sweep.merge()


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_error_is_the_programs_own_and_nothing_else(job, ranks, capsys):
    message = job.run(overrides={"train.seed": 1}, status=2).stderr.partition("error: ")[2].strip()
    assert "\n" in message
    with pytest.raises(upcast.InputError) as failure:
        upcast.train(job.config, ranks, train={"seed": 1})
    assert str(failure.value) == message
    assert not re.search("---|mpi|error", capsys.readouterr().err.replace(str(job.folder), ""))


def test_a_time_limit_raises_with_the_stopped_run(config):
    with pytest.raises(upcast.StoppedError, match=r"Stopped at step \d+ .* train\.time_limit") as stop:
        upcast.train(config, train={"time_limit": "1ms", "max_steps": 10**6})
    assert stop.value.run.summary["steps"] == len(losses(stop.value.run)) > 0
