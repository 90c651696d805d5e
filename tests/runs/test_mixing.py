"""Several sources in one run: their shares, their settings, their caches, and what may change on resuming."""

import json
import re

import pytest
from harness import small_runs
from harness.launch import read_jsonl, write_jsonl
from harness.small_runs import ALLOW, adapter_values, counting


def words(record):
    return [f"w{index}" for index in record["input_ids"]]


def two_sources(folder, settings=None):
    """A table of 30 questions and 50 dialogues, each under names of its own, with weights of 3 and 1."""
    job = small_runs.make_job(folder, chat=True)
    rows = [f"{' '.join(words(record)[:2])},{' '.join(words(record)[2:])},x\n" for record in counting(2, 30)]
    (folder / "table.csv").write_text("".join(["q,a,label\n", *rows]))
    dialogues = [{"turns": small_runs.as_dialogue(record)["messages"]} for record in counting(3, 50)]
    sources = [
        {"path": "table.csv", "columns": {"question": "q", "answer": "a"}, "ignore": "label", "weight": 3},
        {
            "path": write_jsonl(folder / "b.jsonl", dialogues),
            "name": "chat",
            "columns": {"messages": "turns"},
        },
    ]
    job.settings |= {"data.train": sources, "data.eval": None} | (settings or {})
    return job


def of_lengths(folder, lengths, weights, settings=None):
    """Sources of ids. Each length occurs once, so in batches of one, `tokens` tells the example."""
    job = small_runs.make_job(folder, {"train.global_batch_size": 1, "data.eval": None})
    sources = []
    for name, own, weight in zip("abc", lengths, weights, strict=False):
        path = write_jsonl(folder / f"{name}.jsonl", [{"input_ids": [7] * length} for length in own])
        sources.append({"path": str(path), "weight": weight})
    job.settings |= {"data.train": sources, "checkpoint.every_steps": 1000} | (settings or {})
    return job


def reweighted(job, *weights):
    return [
        entry | {"weight": weight} for entry, weight in zip(job.settings["data.train"], weights, strict=True)
    ]


@pytest.mark.parametrize(
    "batch",
    [{"train.global_batch_size": 7}, {"train.global_batch_size": None, "train.global_batch_tokens": 90}],
    ids=["examples", "tokens"],
)
def test_the_shares_hold_in_every_window_and_resume_on_other_ranks(tmp_path, batch):
    job = two_sources(
        tmp_path, batch | {"train.max_steps": None, "train.epochs": 3, "checkpoint.every_steps": 99}
    )
    job.run()
    table, chat = job.column("examples/table"), job.column("examples/chat")
    assert (sum(table), sum(chat)) == (180, 60)
    for first in range(len(table) - 9):
        own, other = sum(table[first : first + 10]), sum(chat[first : first + 10])
        assert abs(own - 0.75 * (own + other)) < 1

    again = job.variant("again", {"cache_dir": job.settings["cache_dir"]})
    again.settings["data.train"] = [
        {**job.settings["data.train"][0], "path": tmp_path / "table.csv"},
        job.settings["data.train"][1],
    ]
    again.run(overrides={"train.stop_after_steps": 5}, ranks=2)
    again.run(overrides={"train.stop_after_steps": 17}, ranks=3)
    again.in_folder("train")
    for name in ("tokens", "examples/table", "learning_rate"):
        assert again.column(name) == job.column(name)
    assert again.column("loss") == pytest.approx(job.column("loss"), rel=1e-5)


def test_prepare_shows_each_source_and_a_new_weight_tokenises_nothing(tmp_path):
    job = two_sources(tmp_path, {"train.max_steps": None, "train.epochs": 2})
    shown = job.run("prepare").stdout
    tokens = dict(re.findall(r"data.train\[(\w+)\]: \d+ examples, (\d+) tokens", shown))
    assert re.search(rf"table +30 +{tokens['table']} +75% +[\d.]+% +4.00\n", shown)
    assert re.search(rf"chat +50 +{tokens['chat']} +25% +[\d.]+% +0.80\n", shown)
    assert "The run is 40 update(s) of up to 4 examples, in 2 epoch(s)" in shown

    job.settings["data.train"] = reweighted(job, 1, 1)
    assert re.search(r"chat .* 50% .* 1.60\n", job.run("prepare", env={"UPCAST_PYTHON": "false"}).stdout)
    stores = set((tmp_path / "cache/stores").iterdir())
    job.settings["data.train"][1]["limit"] = 10
    assert "data.train[chat]: 10 examples" in job.run("prepare").stdout
    assert len(set((tmp_path / "cache/stores").iterdir()) - stores) == 1


def test_a_held_out_share_comes_from_each_source_and_so_do_the_samples(tmp_path):
    job = two_sources(tmp_path, {"data.eval": 0.2, "generate.samples": 3, "generate.max_new_tokens": 2})
    result = job.run(overrides={"train.max_steps": 2})
    assert "data.eval[table]: 6 examples" in result.stderr and "data.eval[chat]: 10 examples" in result.stderr
    last = read_jsonl(job.output / "metrics.jsonl")[-1]
    low, high = sorted([last["eval_table_loss"], last["eval_chat_loss"]])
    assert low < last["eval_loss"] < high

    answers = [json.loads(line) for line in job.in_folder("generate").stdout.splitlines()]
    samples = read_jsonl(job.output / "samples.jsonl")[-1]["samples"]
    assert len(answers) == 16
    assert [sample["ids"] for sample in samples] == [answers[index]["ids"] for index in (0, 6, 1)]


def test_without_weights_each_example_comes_once_an_epoch(tmp_path):
    job = of_lengths(tmp_path, [range(2, 10), range(10, 13)], [None, None], {"train.max_steps": 22})
    job.run()
    tokens = job.column("tokens")
    assert sorted(tokens[:11]) == sorted(tokens[11:]) == list(range(2, 13))


def test_a_limit_counts_over_a_sources_files_and_nothing_beyond_it_is_read(tmp_path):
    job = of_lengths(tmp_path, [range(2, 5), range(5, 9)], [None, None], {"train.max_steps": None})
    with (tmp_path / "b.jsonl").open("a") as file:
        file.write('{"other": 1}\n')
    job.settings["data.train"] = {"path": ["a.jsonl", "b.jsonl"], "limit": 5}
    job.run()
    assert sorted(job.column("tokens")) == [2, 3, 4, 5, 6]


def test_new_weights_and_sources_need_permission_and_each_source_goes_on_where_it_was(tmp_path):
    job = of_lengths(
        tmp_path, [range(2, 14), range(14, 26), range(26, 30)], [3, 1, 1], {"train.max_steps": 28}
    )
    *job.settings["data.train"], third = job.settings["data.train"]
    job.run(overrides={"train.stop_after_steps": 4})
    job.run(overrides={"train.stop_after_steps": 8, "data.train": reweighted(job, 0.75, 0.25)})

    job.settings["data.train"] = reweighted(job, 1, 3)
    assert "shares were 75% + 25%, now 25% + 75%" in job.run(status=2).stderr
    job.run(overrides={"train.stop_after_steps": 16, ALLOW: ["data.train"]})
    job.settings["data.train"] = [third, *reweighted(job, 1, 1)]
    assert "the sources, their contents or their settings have changed" in job.run(status=2).stderr
    job.run(overrides={ALLOW: ["data.train"]})
    assert sum(job.column("examples/a")[8:16]) == 2
    assert sorted(job.column("tokens")) == list(range(2, 30))


def test_weights_that_come_and_go_leave_the_length_of_the_run(tmp_path):
    job = of_lengths(tmp_path, [range(2, 10), range(10, 18)], [None, None], {"train.max_steps": None})
    job.run(overrides={"train.stop_after_steps": 6})
    job.allowing({"data.train": reweighted(job, 1, 1)}, {"train.stop_after_steps": 12})
    assert "The run is 16 update(s)" in job.allowing({"data.train": job.settings["data.train"]}).stderr
    assert job.summary()["steps"] == 16


def test_a_lone_source_goes_on_where_it_was_when_another_joins(tmp_path):
    job = of_lengths(tmp_path, [range(2, 10), range(10, 14)], [1, 1], {"train.max_steps": None})
    job.run(overrides={"data.train": tmp_path / "a.jsonl", "train.stop_after_steps": 4})
    result = job.run(overrides={ALLOW: ["data.train"]})
    assert sorted(job.column("tokens")[:12]) == list(range(2, 14))
    assert f"The run is {job.summary()['steps']} update(s)" in result.stderr


def test_a_held_out_share_is_not_drawn_again_without_a_word(tmp_path):
    job = of_lengths(tmp_path, [range(2, 22), range(22, 30)], [1, 1], {"data.eval": 0.25})
    first, second = job.settings["data.train"]
    job.run(overrides={"data.train": [first], "train.stop_after_steps": 2})
    refused = job.allowing({"data.train": [first | {"limit": 12}]}, status=2)
    assert "examples that were trained on would be held out" in refused.stderr
    assert (
        "held out anew"
        not in job.allowing({"data.train": [first, second]}, {"train.stop_after_steps": 4}).stderr
    )
    write_jsonl(first["path"], counting(0, 30))
    assert "held out anew" in job.run(overrides={ALLOW: ["data.train"]}).stderr


def test_the_plan_allows_for_a_long_example_that_fills_the_batch(tmp_path):
    job = of_lengths(tmp_path, [[60], [3] * 40], [1000, 1], {"train.global_batch_size": 16})
    uniform = job.variant(
        "uniform", {"data.train": write_jsonl(tmp_path / "long.jsonl", [{"input_ids": [7] * 60}] * 16)}
    )
    mixed, expected = (re.search(r"activations .*", each.run("plan").stdout)[0] for each in (job, uniform))
    assert mixed == expected


def test_a_run_changes_between_examples_and_tokens_and_sees_each_example_once(tmp_path):
    job = of_lengths(
        tmp_path, [range(2, 30)], [None], {"train.max_steps": None, "train.global_batch_size": 2}
    )
    job.run(overrides={"train.stop_after_steps": 3})
    message = job.run(overrides={"train.global_batch_tokens": 60}, status=2).stderr
    assert "train.global_batch_tokens: was null, now 60" in message and "batch_size" not in message
    job.allowing({"train.global_batch_tokens": 60}, {"train.stop_after_steps": 5})
    job.in_folder("train", {"train.stop_after_steps": 6})
    assert all(30 < tokens <= 60 for tokens in job.column("tokens")[3:])
    job.in_folder("train", {"train.global_batch_size": 1, ALLOW: ["train.global_batch_size"]})
    assert max(job.column("tokens")[6:]) < 30 and sum(job.column("tokens")) == sum(range(2, 30))


def test_epochs_in_tokens_end_with_an_evaluation_and_a_checkpoint(tmp_path):
    settings = {"train.global_batch_size": None, "train.global_batch_tokens": 25, "train.max_steps": None}
    settings |= {"train.epochs": 3, "train.eval_strategy": "epoch", "checkpoint.save_strategy": "epoch"}
    job = small_runs.make_job(tmp_path, settings | {"checkpoint.every_steps": None})
    job.run()
    epoch = sum(len(record["input_ids"]) for record in read_jsonl(job.settings["data.train"]))
    tokens = job.column("tokens")
    ends = [step for step in range(1, len(tokens) + 1) if sum(tokens[:step]) % epoch == 0]
    assert len(ends) == 3 and list(job.eval_losses()) == [0, *ends] and job.checkpoint_steps() == ends

    again = job.variant("again")
    again.run(overrides={"train.stop_after_steps": ends[0] + 1})
    again.run()
    assert again.eval_losses() == job.eval_losses()
    assert adapter_values(again.adapter) == adapter_values(job.adapter)


@pytest.mark.parametrize("objective", ["dpo", "kto", "classify"])
def test_the_sources_losses_add_up_under_other_objectives(tmp_path, objective):
    def record(ids, label):
        if objective == "classify":
            return {"input_ids": ids, "label": "yes" if label else "no"}
        if objective == "kto":
            return {"prompt_ids": ids[:2], "completion_ids": ids[2:], "label": label}
        return {"prompt_ids": ids[:2], "chosen_ids": ids[2:], "rejected_ids": ids[:1:-1]}

    job = small_runs.make_job(tmp_path, {"objective.type": objective, "data.eval": 0.25})
    job.settings |= {"train.global_batch_size": None, "train.global_batch_tokens": 70, "data.train": []}
    for seed, name in enumerate("ab"):  # each has one class only
        records = [record(each["input_ids"], seed == 0) for each in counting(seed, 12)]
        job.settings["data.train"].append(
            {"path": write_jsonl(tmp_path / f"{name}.jsonl", records), "weight": 1}
        )
    result = job.run(ranks=2)
    assert "every example is" not in result.stderr and "without an example" not in result.stderr
    for update in job.updates():
        counts = {name: update[f"examples/{name}"] for name in "ab"}
        total = sum(count * update[f"loss/{name}"] for name, count in counts.items() if count)
        assert total / sum(counts.values()) == pytest.approx(update["loss"], rel=1e-5)
    last = read_jsonl(job.output / "metrics.jsonl")[-1]
    counts = {name: int(count) for name, count in re.findall(r"data.eval\[(\w)\]: (\d+)", result.stderr)}
    total = sum(count * last[f"eval_{name}_loss"] for name, count in counts.items())
    assert total / sum(counts.values()) == pytest.approx(last["eval_loss"])


def test_a_sweep_over_weights_equals_its_runs_alone(tmp_path):
    job = of_lengths(tmp_path, [range(2, 10), range(10, 18)], [3, 1], {"train.global_batch_size": 4})
    sweep = job.variant("sweep", {"sweep": {"data.train": [reweighted(job, 3, 1), reweighted(job, 1, 1)]}})
    job.run()
    sweep.run()
    members = {folder.name: read_jsonl(folder / "metrics.jsonl") for folder in sweep.output.glob("train-*")}
    assert [update["loss/b"] for update in members["train-a-3+b-1"]] == pytest.approx(
        job.column("loss/b"), rel=1e-5
    )
    assert {update["examples/b"] for update in members["train-a-1+b-1"]} == {2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": [{"path": "a.jsonl", "wieght": 2}]}, "Did you mean 'weight'?"),
        (
            {"data.train": [{"path": "a.jsonl", "weight": 0}]},
            "the weight of entry 1 must be a number above 0",
        ),
        ({"data.train": ["a.jsonl", {"name": "b"}]}, "entry 2 has no path"),
        ({"data.train": [{"path": "a.jsonl", "name": "x"}] * 2}, 'two sources have the name "x"'),
        ({"data.train": [{"path": "a.jsonl"}] * 257}, "over the limit of 256"),
        ({"data.train": ["a.jsonl", {"path": "gone.jsonl"}]}, "data.train[gone]: "),
        ({"data.eval": [{"path": "a.jsonl", "weight": 2}]}, "an evaluation takes every example once"),
        ({"train.global_batch_tokens": 99}, "takes the place of train.global_batch_size"),
        ({"train.eval_strategy": "epoch"}, "needs data.eval"),
        ({"checkpoint.save_strategy": "epoch"}, "checkpoint.every_steps has no effect"),
        (
            {"train.global_batch_size": None, "train.global_batch_tokens": 9}
            | {"train.max_steps": None, "train.epochs": 1e8},
            "Set train.max_steps instead",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, settings, message):
    job = of_lengths(tmp_path, [range(2, 5)], [None], settings)
    assert message in job.run(status=2).stderr
