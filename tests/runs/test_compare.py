"""upcast compare: what its table says of each run, which is best, and where the page goes."""

import json
import re
import shutil
import statistics
from html import unescape
from urllib.parse import unquote

import pytest
from harness import small_runs
from harness.launch import run, write_jsonl
from harness.released_runs import FIXTURES
from harness.small_runs import counting, snapshot
from harness.waiting import wait_until

RATE = "optimizer.learning_rate"
HOSTILE = "<img src=x> a=b #?&amp;\x1b[31m"
RELEASED = FIXTURES / "release-00b3dbf"


class Table:
    def __init__(self, result):
        self.stdout, self.stderr = result.stdout, result.stderr
        table, self.text = result.stdout.split("\n\n")
        header, *lines = table.splitlines()
        self.columns = re.split(r"  +", header.strip())[1:]
        cells = [re.split(r"  +", line[2:]) for line in lines]
        self.rows = {label: dict(zip(self.columns, rest, strict=True)) for label, *rest in cells}
        self.best = [row[0] for row, line in zip(cells, lines, strict=True) if line.startswith("*")]
        self.verdict = self.text.splitlines()[-1]

    def column(self, name):
        return {label: row[name] for label, row in self.rows.items()}


@pytest.fixture
def compare(tmp_path):
    def command(*words, cwd=tmp_path, ranks=None):
        return Table(run("compare", *words, cwd=cwd, ranks=ranks))

    return command


def member(job, name, settings=None):
    return job.variant(name, {"output": job.folder / "runs" / name} | (settings or {}))


def trained(job, name, settings=None, status=0):
    variant = member(job, name, settings)
    variant.run(status=status)
    return variant


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return small_runs.make_job(tmp_path_factory.mktemp("job"), {"train.eval_every": 2})


@pytest.fixture(scope="module")
def slow(job):
    return trained(job, "slow", {RATE: 0.001})


@pytest.fixture(scope="module")
def fast(job):
    return trained(job, "fast", {RATE: 0.02})


@pytest.fixture
def sweep(slow, fast, tmp_path):
    """Copies, whose model and data are elsewhere."""
    for each in slow, fast:
        shutil.copytree(each.output, tmp_path / "sweep" / each.output.name)
    (tmp_path / "sweep/notes").mkdir()
    return tmp_path / "sweep"


def test_a_folder_of_runs_gives_what_differs_how_each_did_and_the_best(compare, sweep, slow, fast):
    before = snapshot(sweep)
    table = compare(sweep, ranks=2)
    assert table.columns == ["state", "steps", "train loss", "eval loss", "best eval loss", RATE]
    for each in slow, fast:
        summary = each.summary()
        assert table.rows[each.output.name] == {
            "state": "finished",
            "steps": "8",
            "train loss": f"{statistics.mean(each.column('loss')[-5:]):.4f}",
            "eval loss": f"{summary['result_eval_loss']:.4f}",
            "best eval loss": f"{summary['best_eval_loss']:.4f} (step {summary['best_step']})",
            RATE: str(each.settings[RATE]),
        }
    assert fast.summary()["result_eval_loss"] < slow.summary()["result_eval_loss"]
    assert table.best == ["fast"]
    assert table.text == f"Best: fast, with the lowest evaluation loss, {table.rows['fast']['eval loss']}.\n"
    assert table.stderr.count(str(sweep / "compare.html")) == 1
    after = snapshot(sweep)
    assert after.pop("compare.html")[0].count(b'<g class="run r0 best"><title>fast<') >= 2
    assert after == before
    assert compare(*sorted(sweep.glob("[cfs]*"))).stdout == table.stdout


def test_names_stay_text_and_tell_runs_apart(compare, sweep, tmp_path):
    (sweep / "slow").rename(sweep / HOSTILE)
    twin = shutil.copytree(sweep / "fast", tmp_path / "other/fast")
    (tmp_path / "link").symlink_to(twin)
    table = compare(sweep / HOSTILE, "sweep/fast/", twin, "link", "sweep/../sweep/fast", "--output=a/b.html")
    shown = HOSTILE.replace("\x1b", r"\x1b")
    assert list(table.rows) == ["sweep/fast", "other/fast", shown]
    assert table.verdict.startswith("Best: sweep/fast and other/fast, tied for")
    page = (tmp_path / "a/b.html").read_text()
    assert not re.search("<img|<script|\x1b", page)
    links = {
        unescape(label): unquote(url) for url, label in re.findall(r'<a href="([\w./%-]+)">(.*?)<', page)
    }
    assert links[shown] == f"../sweep/{HOSTILE}/report.html"
    assert [(tmp_path / "a" / link).is_file() for link in links.values()] == [True] * 3


def test_each_state_is_named_and_only_sound_runs_compete(compare, job, slow, sweep):
    stopped = trained(job, "stopped", {RATE: 0.002, "train.stop_after_steps": 3})
    failed = trained(job, "failed", {RATE: 1e20}, status=3)
    # The verdict alone must keep it from winning, so it has the lowest loss.
    summary = sweep / "fast/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"finished": False, "diverged": True}))
    endless = member(job, "endless", {RATE: 0, "train.max_steps": 10**6, "checkpoint.keep": 1})
    with endless.start() as process:
        wait_until(endless.checkpoint_steps, process)
        table = compare(sweep, stopped.output, failed.output, endless.output)
    assert table.column("state") == {
        "slow": "finished",
        "stopped": "stopped",
        "endless": "running or killed",
        "fast": "diverged",
        "failed": "failed",
    }
    assert table.rows["stopped"]["steps"] == "3/8"
    assert table.rows["stopped"]["eval loss"] == f"{stopped.eval_losses()[2]:.4f} (step 2)"
    assert table.best == ["slow"]
    assert "Not finished, so the order may change: stopped and endless." in table.text
    assert compare(endless.output).column("state") == {"endless": "running or killed"}
    assert compare(failed.output, slow.output).best == ["slow"]
    assert compare(failed.output, sweep / "fast").verdict.startswith("No best: every run diverged, failed")


def test_losses_on_other_data_are_not_compared(compare, job, slow, fast):
    other = write_jsonl(job.folder / "other.jsonl", small_runs.unlike_counting(2, 6))
    settings = {"data.eval": other, RATE: 0.02}
    last = trained(job, "last", settings)
    best = trained(job, "best", settings | {"checkpoint.result": "best"})
    table = compare(slow.output, last.output)
    assert table.best == []
    assert table.verdict.startswith("No best: the runs differ in evaluation data")
    assert table.column("data.eval") == {"slow": "eval.jsonl", "last": "other.jsonl"}

    table = compare(last.output, slow.output, fast.output)
    assert "Not compared, for a difference in evaluation data: last." in table.text
    assert table.verdict.startswith("Best of the 2 that can be compared: fast,")

    table = compare(slow.output, last.output, best.output, fast.output)
    assert table.column("group") == {"fast": "1", "slow": "1", "best": "2", "last": "2"}
    assert table.best == ["fast", "best"]  # which differs from `last` only in the step that is its result


def test_data_and_bases_are_known_by_their_contents(compare, job, slow, tmp_path):
    elsewhere = small_runs.make_job(tmp_path / "elsewhere", {RATE: 0.02})
    moved = trained(elsewhere, "moved")
    weights = elsewhere.folder / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    changed = trained(elsewhere, "changed")
    shutil.rmtree(elsewhere.folder / "model")
    elsewhere.settings["data.eval"].unlink()
    table = compare(slow.output, moved.output, changed.output)
    assert table.best == ["moved"]
    assert "Not compared, for a difference in base model: changed." in table.text


def test_without_evaluation_data_the_training_loss_decides(compare, job, slow):
    blind = trained(job, "blind", {"data.eval": None, "train.eval_every": None, RATE: 0.02})
    table = compare(slow.output, blind.output)
    assert "For want of evaluation data" in table.text
    assert (
        table.verdict == f"Best: blind, with the lowest training loss, {table.rows['blind']['train loss']}."
    )


def test_dpo_under_different_betas_is_judged_by_accuracy(compare, job):
    def pairs(seed):
        return [
            {"prompt_ids": ids[:2], "chosen_ids": ids[2:], "rejected_ids": [3, 4, 5]}
            for ids in (record["input_ids"] for record in counting(seed, 8))
        ]

    dpo = {"objective.type": "dpo"} | {
        key: write_jsonl(job.folder / f"{key}.jsonl", pairs(seed))
        for seed, key in enumerate(["data.train", "data.eval"])
    }
    idle = trained(job, "idle", dpo | {"objective.beta": 0.5, RATE: 0})
    keen = trained(job, "keen", dpo | {"objective.beta": 0.1})
    smaller = trained(job, "smaller", dpo | {"objective.beta": 0.1, "train.global_batch_size": 2})
    table = compare(idle.output, keen.output)
    accuracy = f"{keen.summary()['eval_rewards/accuracies']:.2%}"
    assert table.column("eval accuracy") == {"keen": accuracy, "idle": "0.00%"}
    assert "differ in objective.beta" in table.text
    assert table.verdict == f"Best: keen, with the highest evaluation accuracy, {accuracy}."
    assert "lowest evaluation loss" in compare(keen.output, smaller.output).verdict


def test_edits_damage_and_deleted_checkpoints_do_not_change_the_table(compare, sweep):
    whole = compare(sweep)
    config = sweep / "fast/config.yaml"
    config.write_text(config.read_text().replace("learning_rate: 0.02", "learning_rate: 0.5"))
    (sweep / "fast/checkpoints/step-00000008/manifest.json").write_text("{")
    shutil.rmtree(sweep / "slow/checkpoints")
    table = compare(sweep)
    assert (table.rows, table.verdict) == (whole.rows, whole.verdict)
    assert "a checkpoint is passed over" in table.stderr
    assert "no checkpoint has its fingerprint: slow." in table.text


def test_runs_of_the_first_release(compare, tmp_path):
    runs = sorted(RELEASED.glob("*/run"))
    table = compare(*runs)
    for folder in runs:
        loss = json.loads((folder / "summary.json").read_text())["eval_loss"]
        row = table.rows[f"{folder.parent.name}/run"]
        assert (row["state"], row["steps"], row["eval loss"]) == ("stopped", "4/7", f"{loss:.4f}")
    assert table.best == []
    assert "base model" in table.verdict
    assert compare(runs[0], shutil.copytree(runs[0], tmp_path / "copy")).best == ["run", "copy"]


def test_the_page_stays_out_of_the_runs_and_replaces_only_its_like(compare, sweep):
    assert compare(".", cwd=sweep / "fast").verdict == "No best: there is only one run."
    page = sweep / "compare.html"
    assert "Comparison of 1 run<" in page.read_text()
    compare(sweep)
    assert "Comparison of 2 runs<" in page.read_text()
    page.write_text(page.read_text().replace("Comparison", "Mine"))
    before = snapshot(sweep)
    for output, words in [
        (page, "is not a comparison as Upcast wrote it"),
        (sweep, "is a folder"),
        (sweep / "fast/page.html", "inside the run"),
        (page / "page.html", "not a folder that can be written to"),
    ]:
        assert words in run("compare", sweep, "--output", output, status=2, ranks=None).stderr
    assert snapshot(sweep) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the runs to compare"),
        (["gone"], "'gone' does not exist"),
        (["sweep", "output=x"], "takes folders and no settings"),
        (["sweep/notes"], "is not a run, and holds none"),
        (["sweep/fast/config.yaml"], "is not a folder"),
        (["sweep", "--output"], "--output needs a value"),
        (["sweep", "--best"], "has no option --best"),
    ],
)
def test_bad_arguments_are_refused(sweep, words, message):
    result = run("compare", *words, cwd=sweep.parent, status=2, ranks=None)
    assert message in result.stderr
    assert not result.stdout
    assert not list(sweep.parent.rglob("compare.html"))
