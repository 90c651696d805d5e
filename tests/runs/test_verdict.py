"""The report says whether a run worked, the last lines agree, and their commands do the job."""

import html
import re
import shlex
import shutil

import pytest
from harness import released_runs, small_runs
from harness.launch import run, write_jsonl
from harness.small_runs import SmallJob, counting, step_of, unlike_counting
from harness.waiting import wait_until

RATE = "optimizer.learning_rate"


class Report:
    def __init__(self, job):
        self.page = (job.output / "report.html").read_text()
        self.tone, self.verdict = re.search(
            r'class="verdict (\w+)">(.*?)</section>', self.page, re.S
        ).groups()
        self.headline, self.command, self.error = (
            "".join(self.all(rf"<{tag}>(.*?)</{tag}>", self.verdict)) for tag in ("strong", "kbd", "pre")
        )
        self.resumes = [int(step) for step in self.all(r"<title>resumed at step (\d+)<")]
        self.warnings = self.all(r"<li><small>.*?</small>(.*?)</li>")

    def all(self, pattern, text=None):
        return [html.unescape(found) for found in re.findall(pattern, text or self.page, re.S)]

    def follow(self):
        return run(*shlex.split(self.command)[1:], ranks=None)


def warnings_in(stderr):
    return re.findall(r"^warning: (.*)", stderr, re.M)


def assert_agree(result, report):
    last_lines = "".join(result.stderr.splitlines()[-2:])
    assert report.headline in last_lines
    assert report.command in last_lines


def test_a_stopped_run_says_how_to_go_on_and_then_that_it_worked(tmp_path):
    job = small_runs.make_job(tmp_path, {"output": tmp_path / "it's a run"})
    stopped = job.run("train", {"train.stop_after_steps": 3})
    report = Report(job)
    assert (report.tone, report.headline) == ("unknown", "Stopped at step 3 of 8")
    assert report.command in stopped.stderr.splitlines()[-1]

    finished, report = report.follow(), Report(job)
    losses = job.eval_losses()
    assert report.tone == "good"
    gain = re.fullmatch(r"Better than the base: the evaluation loss fell by (.*)%", report.headline)[1]
    assert float(gain) == pytest.approx(100 - 100 * losses[8] / losses[0], abs=0.5)
    assert (report.resumes, report.warnings, report.command) == ([3], [], "")
    assert_agree(finished, report)


def test_a_run_that_ends_worse_is_no_success(tmp_path):
    job = small_runs.make_job(tmp_path, {"train.max_steps": 30})
    write_jsonl(job.settings["data.eval"], unlike_counting(1, 6))
    result, report = job.run(), Report(job)
    assert report.tone == "bad"
    assert report.headline.startswith("Worse than the base")
    assert "best step" not in report.verdict
    assert "best: step" not in report.page
    assert_agree(result, report)


def test_an_overfitted_run_names_its_best_step_and_how_to_use_it(tmp_path):
    job = small_runs.make_job(tmp_path, {"train.max_steps": 120, "train.eval_every": 4, RATE: 0.02})
    job.settings |= {"adapter.r": 8, "checkpoint.every_steps": None, "checkpoint.keep": 1}
    write_jsonl(job.settings["data.eval"], counting(1, 4) + counting(2, 3, step=7))
    result, report = job.run(), Report(job)
    best = job.summary()["best_step"]
    assert report.tone != "good"
    assert re.fullmatch(f"Overfitted.*: step {best} is better than the last", report.headline)
    assert f"<title>best: step {best}</title><circle" in report.page
    assert_agree(result, report)

    result, report = report.follow(), Report(job)
    assert (step_of(job.adapter), report.tone, report.resumes) == (best, "good", [])
    assert_agree(result, report)


def test_without_evaluation_data_it_cannot_tell(tmp_path):
    job = small_runs.make_job(tmp_path, {"data.eval": None})
    result, report = job.run(), Report(job)
    assert (report.tone, report.headline[:11]) == ("unknown", "Cannot tell")
    assert_agree(result, report)


def test_a_failure_is_shown_until_another_launch_gets_past_it(tmp_path):
    job = small_runs.make_job(tmp_path)
    job.run("train", {"train.stop_after_steps": 2, "train.eval_every": 2})
    failed = job.allowing({RATE: 1e20}, {"checkpoint.every_steps": 100}, status=3)
    job.run("export")  # which writes the page again
    report = Report(job)
    assert (report.tone, report.headline) == ("bad", f"Failed after step {job.column('step')[-1]}")
    assert RATE in report.error
    assert "<title>best: step 2</title>" in report.page
    assert report.error.strip() in failed.stderr
    job.allowing({RATE: 0.005})
    assert (Report(job).tone, Report(job).error) == ("good", "")


def test_a_killed_launch_does_not_leave_the_verdict_of_the_one_before(tmp_path):
    job = small_runs.make_job(tmp_path)
    job.run()
    with job.start("train", {"train.max_steps": 10**6, small_runs.ALLOW: ["train"]}) as process:
        wait_until(job.checkpoint(10).exists, process)
    assert Report(job).headline.startswith("Not finished")


def test_resumes_and_warnings_follow_the_branch(tmp_path):
    job = small_runs.make_job(tmp_path, {"data.shuffle": False})
    records = counting(0, 24)
    write_jsonl(job.settings["data.eval"], records[:6])
    (early,) = warnings_in(job.run("train", {"train.stop_after_steps": 2}).stderr)
    assert warnings_in(job.run("train", {"train.stop_after_steps": 6}).stderr) == [early]
    (job.checkpoint(6) / "rank-00000.h5").write_text("damaged")
    late = warnings_in(job.run().stderr)
    assert len(late) == 3
    whole = ([2, 4], [early, *late[:2]])
    assert (Report(job).resumes, Report(job).warnings) == whole

    other = job.variant("other", {"checkpoint.from": job.checkpoint(8)})
    other.run()
    assert (Report(other).resumes, Report(other).warnings) == ([2, 4, 8], whole[1])

    job.run("train", {"checkpoint.from": 2})
    assert (Report(job).resumes, Report(job).warnings) == ([2], [early])
    (aside,) = (job.output / "checkpoints/set-aside").glob("step-00000008*")
    job.run("train", {"checkpoint.from": aside})
    assert (Report(job).resumes, Report(job).warnings) == ([2, 4, 8], whole[1])


def test_each_member_of_a_sweep_has_its_own_warnings_and_verdict(tmp_path):
    job = small_runs.make_job(tmp_path, {"data.eval": None})
    job.settings["sweep"] = {
        "data.eval": [tmp_path / "train.jsonl", tmp_path / "eval.jsonl"],
        RATE: [0.005, 1e20],
    }
    job.run(status=3)
    reports = {
        folder.name: Report(SmallJob(tmp_path, {"output": folder})) for folder in job.output.glob("eval-*")
    }
    assert len(reports) == 4
    for name, report in reports.items():
        assert len(report.warnings) == name.startswith("eval-train"), name
        assert report.headline.startswith("Better" if "0.005" in name else "Failed"), name


def test_a_run_of_the_first_release_gets_a_verdict(tmp_path):
    job, _ = released_runs.restore("00b3dbf", "t5-fp16", tmp_path)
    shutil.rmtree(job.output / "adapter", ignore_errors=True)
    run("export", job.output, ranks=None)
    assert Report(job).headline == "Stopped at step 4 of 7"
    Report(job).follow()
    assert Report(job).resumes == [4]
    assert Report(job).headline == "Cannot tell whether it worked: the base was not evaluated on this data"
