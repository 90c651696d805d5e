"""report.to, against a real MLflow server, W&B's offline mode and a stand-in for W&B's service."""

import os
import shutil
import signal

import psutil
import pytest
from harness.launch import read_jsonl, run, write_jsonl
from harness.requirements import require_module
from harness.small_runs import counting, make_job, snapshot
from harness.trackers import QUIET, MlflowServer, free_port, items_of, offline_records, serve_wandb
from harness.waiting import wait_until

ENDLESS = {"train.max_steps": 10**6, "checkpoint.every_steps": None, "train.eval_every": None}


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    """No login, and no tracker but those that a test names."""
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "WANDB_", "DATABRICKS_", "XDG_")):
            monkeypatch.delenv(name)
    nobody = f"http://127.0.0.1:{free_port()}"
    addresses = {"MLFLOW_TRACKING_URI": nobody, "WANDB_BASE_URL": nobody, "HOME": str(tmp_path / "home")}
    for name, value in (QUIET | addresses | {"NETRC": str(tmp_path / "netrc")}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    require_module("flask")
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def server(running_server, environment, request, monkeypatch):
    """With an experiment for this test, whose runs `found` gives."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", running_server.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    running_server.found = lambda: running_server.runs(request.node.name)
    return running_server


def tracked_job(folder, to="mlflow", settings=None):
    return make_job(folder, {"report.to": [to], "train.eval_every": 2} | (settings or {}))


def warnings_in(text):
    return [line for line in text.splitlines() if line.startswith("warning: ")]


def logged(job, name):
    return [
        (record["step"], record[name])
        for record in read_jsonl(job.output / "metrics.jsonl")
        if name in record
    ]


def assert_holds(server, found, job):
    names = {name for record in read_jsonl(job.output / "metrics.jsonl") for name in record} - {"step"}
    assert set(found["metrics"]) == names
    for name in names - {"tokens_per_second", "peak_memory_bytes", "gathered_bytes"}:
        assert server.curve(found, name) == logged(job, name), name


def freeze_after(step, job, process):
    """Lets the program train past `step`, and pauses it, but not its sender. Returns the step it reached."""

    def updates():
        return (job.output / "metrics.jsonl").read_text().count('"loss"')

    process.popen.send_signal(signal.SIGCONT)
    wait_until(lambda: (job.output / "metrics.jsonl").exists() and updates() > step, process)
    process.popen.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(process.popen.pid).status() == psutil.STATUS_STOPPED, process)
    return updates()


def wait_for_step(step, server, process):
    wait_until(lambda: any(len(server.curve(each, "loss")) >= step for each in server.found()), process)


def assert_all_end(processes):
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert not [each.cmdline() for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_a_killed_and_resumed_run_is_one_unbroken_curve(tmp_path, server):
    job = tracked_job(tmp_path, settings=ENDLESS)
    first = job.run(overrides={"train.stop_after_steps": 4})
    (found,) = server.found()
    assert found["status"] == "KILLED" and f"/runs/{found['run_id']}" in first.stderr and not first.stdout

    with job.start() as process:
        reached = freeze_after(8, job, process)
        wait_for_step(reached, server, process)
        assert server.found()[0]["status"] == "RUNNING" and job.checkpoint_steps() == [4]
        senders = psutil.Process(process.popen.pid).children(recursive=True)
        process.popen.kill()
        assert_all_end(senders)
    assert senders and server.found()[0]["status"] == "FAILED"

    # On two ranks the repeated steps round otherwise, and are still the same steps.
    result = job.run(overrides={"train.stop_after_steps": reached + 5}, ranks=2)
    (found,) = server.found()
    assert not warnings_in(result.stderr) and result.stderr.count("The MLflow run") == 1
    steps, losses = zip(*server.curve(found, "loss"), strict=True)
    assert list(steps) == list(range(1, reached + 6))
    assert losses == pytest.approx(job.column("loss"), abs=1e-5)
    assert losses[-5:] == tuple(job.column("loss")[-5:])

    # Other settings from a checkpoint at the curve's end repeat nothing.
    job.allowing({"train.max_steps": reached + 8})
    (found,) = server.found()
    assert [step for step, _ in server.curve(found, "loss")] == list(range(1, reached + 9))
    assert found["status"] == "FINISHED" and found["tags"]["summary.steps"] == str(reached + 8)
    assert found["params"]["train.max_steps"] == "1000000"
    assert found["tags"]["changed.train.max_steps"] == str(reached + 8)


def test_killing_the_server_costs_one_warning_and_no_step(tmp_path, server):
    job = tracked_job(tmp_path, settings=ENDLESS)
    with job.start() as process:
        reached = freeze_after(4, job, process)
        wait_for_step(reached, server, process)
        server.kill()
        try:
            reached = freeze_after(reached + 4, job, process)
            wait_until(lambda: warnings_in(process.stderr()), process)
            reached = freeze_after(reached + 4, job, process)
        finally:
            server.start()
        wait_for_step(reached, server, process)
        # As Slurm does, to every process of the job.
        for each in [process.popen, *psutil.Process(process.popen.pid).children(recursive=True)]:
            each.send_signal(signal.SIGTERM)
        process.popen.send_signal(signal.SIGCONT)
        (warning,) = warnings_in(process.wait(75).stderr)
    assert server.uri in warning and "Training does not wait" in warning
    (found,) = server.found()
    assert found["status"] == "KILLED"
    assert_holds(server, found, job)


def test_a_server_that_hangs_ends_no_run_and_gets_it_at_the_next_launch(tmp_path, server):
    job = tracked_job(tmp_path)
    with server.frozen():
        (warning,) = warnings_in(job.run().stderr)
    assert "does not answer" in warning and job.summary()["finished"]
    for _ in range(2):
        result = job.run()
        assert "nothing to train" in result.stderr and not warnings_in(result.stderr)
        (found,) = server.found()
        assert found["status"] == "FINISHED"
        assert_holds(server, found, job)


def test_another_history_gets_another_run(tmp_path, server):
    job = tracked_job(tmp_path)
    job.run()
    before = logged(job, "loss")
    job.run(overrides={"checkpoint.from": 4})
    assert len(server.found()) == 1

    result = job.allowing({"optimizer.learning_rate": 0.02}, {"checkpoint.from": 4})
    old, new = server.found()
    assert "is a new one, since steps" in result.stderr and logged(job, "loss") != before
    assert server.curve(old, "loss") == before and old["status"] == "FINISHED"
    assert_holds(server, new, job)

    copy = shutil.copytree(job.output, tmp_path / "copy")
    assert "is a copy" in run("train", copy, ranks=None).stderr
    run("train", job.output.rename(tmp_path / "moved"), ranks=None)
    assert [each["run_name"] for each in server.found()] == ["run", "run", "copy"]

    # As `rm -r run/*` leaves it.
    shutil.copytree(tmp_path / "moved/.record", job.output / ".record")
    shutil.rmtree(tmp_path / "moved")
    job.run()
    assert len(server.found()) == 4
    assert_holds(server, server.found()[-1], job)


def test_a_deleted_run_or_another_project_gets_the_whole_history(tmp_path, server):
    job = tracked_job(tmp_path)
    job.run(overrides={"train.stop_after_steps": 4})
    server.call("mlflow/runs/delete", {"run_id": server.found()[0]["run_id"]})
    job.run(env={"MLFLOW_TAGS": '{"team": "orders"}'})
    (found,) = server.found()
    assert found["tags"]["team"] == "orders"
    assert_holds(server, found, job)

    job.run(overrides={"report.project": "it's <elsewhere>", "report.run_name": "second try"})
    (found,) = server.runs("it's <elsewhere>")
    assert found["run_name"] == "second try"
    assert_holds(server, found, job)


def test_the_environment_may_name_the_run(tmp_path, server):
    run_id = server.call("mlflow/runs/create", {"experiment_id": "0"})["run"]["info"]["run_id"]
    job = tracked_job(tmp_path)
    job.run(env={"MLFLOW_RUN_ID": run_id})
    assert server.curve({"run_id": run_id}, "loss") == logged(job, "loss") and not server.found()


def test_a_sweeps_members_are_runs_of_their_own_with_their_endings_and_samples(tmp_path, server):
    sweep = {"sweep": {"optimizer.learning_rate": [0.005, 1e20]}, "report.run_name": "rates"}
    job = tracked_job(tmp_path, settings=sweep | {"generate.samples": 1, "generate.max_new_tokens": 2})
    write_jsonl(tmp_path / "prompts.jsonl", counting(2, 1))
    assert not warnings_in(
        job.run(overrides={"generate.prompts": tmp_path / "prompts.jsonl"}, status=3).stderr
    )
    good, bad = sorted(server.found(), key=lambda each: each["run_name"])
    assert (good["run_name"], good["status"]) == ("rates/learning_rate-0.005", "FINISHED")
    assert bad["status"] == "FAILED" and bad["tags"]["upcast.sweep"] == "run"
    job.output /= "learning_rate-0.005"
    assert_holds(server, good, job)
    place = good["artifact_uri"].removeprefix("mlflow-artifacts:/")
    table = server.call(f"mlflow-artifacts/artifacts/{place}/samples.json")
    samples = read_jsonl(job.output / "samples.jsonl")
    assert [(row[0], row[3]) for row in table["data"]] == [
        (s["step"], str(s["samples"][0]["ids"])) for s in samples
    ]


def test_every_class_name_gets_a_curve_of_its_own(tmp_path, server):
    labels = ["plain", "a+b", "a&b", "a_b", "../up", "x/y", "x", "né 猫", ".", "long" * 80, "long" * 81]
    records = [record | {"label": labels[n % len(labels)]} for n, record in enumerate(counting(0, 22))]
    data = write_jsonl(tmp_path / "labelled.jsonl", records)
    job = tracked_job(
        tmp_path, settings={"objective.type": "classify", "data.train": data, "data.eval": data}
    )
    assert "report.to" not in job.run().stderr
    names = [name for name in server.found()[0]["metrics"] if name.startswith("eval_f1.")]
    assert len(names) == len(labels) and {"eval_f1.plain", "eval_f1.a_b", "eval_f1.né 猫"} <= set(names)


@pytest.mark.parametrize(
    "password", ["hunter%402", "hunter2/#ab@x"], ids=["quoted", "that breaks the address"]
)
def test_credentials_reach_no_log_and_no_file(tmp_path, server, password):
    job = tracked_job(tmp_path, settings={"report.to": ["mlflow", "wandb"]})
    address = f"http://127.0.0.1:{password}@127.0.0.1:{server.port}"  # loopback, however it is read
    result = job.run(env={"MLFLOW_TRACKING_URI": address, "WANDB_BASE_URL": address})
    assert len(server.found()) == ("%" in password) and f"http://127.0.0.1:{server.port}" in result.stderr
    assert "hunter" not in result.stderr + result.stdout
    assert not [name for name, (contents, _) in snapshot(job.output).items() if b"hunter" in contents]


def test_a_missing_client_or_login_gives_one_warning_each(tmp_path):
    (tmp_path / "mlflow.py").write_text("raise ModuleNotFoundError(\"No module named 'mlflow'\")")
    job = tracked_job(tmp_path, settings={"report.to": ["mlflow", "wandb"]})
    missing, logged_out = sorted(warnings_in(job.run(env={"PYTHONPATH": tmp_path}).stderr))
    assert "-m pip install mlflow-skinny" in missing and "Run `wandb login`" in logged_out
    assert job.summary()["finished"]
    assert not warnings_in(job.run(overrides={"report.to": ["wandb"]}, env={"WANDB_MODE": "disabled"}).stderr)


def assert_rows_hold(rows, job):
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    for theirs, ours in {"train/loss": "loss", "eval/loss": "eval_loss"}.items():
        assert [(row["train/global_step"], row[theirs]) for row in rows if theirs in row] == logged(job, ours)


def test_wandbs_offline_run_holds_every_step_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_PROJECT", "orders")
    write_jsonl(tmp_path / "prompts.jsonl", counting(2, 1))
    sampling = {
        "generate.samples": 1,
        "generate.max_new_tokens": 2,
        "generate.prompts": tmp_path / "prompts.jsonl",
    }
    job = tracked_job(tmp_path, "wandb", sampling)
    job.run(overrides={"train.stop_after_steps": 5})
    (first,) = job.output.glob("wandb/offline-run-*/*.wandb")
    assert [each.exit.exit_code for each in offline_records(first) if each.HasField("exit")] == [255]

    shutil.rmtree(job.checkpoint(5))
    result = job.run()
    assert not warnings_in(result.stderr) and "wandb:" not in result.stderr and not result.stdout
    (file,) = job.output.glob("wandb/offline-run-*/*.wandb")
    records = offline_records(file)
    start = next(each.run for each in records if each.HasField("run"))
    assert (file.name, start.project, start.display_name) == (first.name, "orders", "run")
    assert items_of(start.config.update)["adapter.r"] == 2
    rows = [items_of(each.history.item) for each in records if each.HasField("history")]
    assert_rows_hold(rows, job)
    assert [row["train/global_step"] for row in rows if "eval/samples.nrows" in row] == [0, 2, 4, 6, 8]
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [0]

    before = snapshot(job.output / "wandb")
    job.run()
    assert snapshot(job.output / "wandb") == before


@pytest.fixture
def wandb(environment, monkeypatch):
    with serve_wandb() as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        yield server


def test_wandb_resumes_from_what_its_service_holds(tmp_path, wandb):
    job = tracked_job(tmp_path, "wandb", ENDLESS)
    assert not warnings_in(
        job.run(
            overrides={"train.stop_after_steps": 4}, env={"WANDB_PROJECT": "orders", "WANDB_RUN_ID": "mine"}
        ).stderr
    )
    ((run_id, found),) = wandb.runs.items()
    assert (run_id, found["project"], found["name"], found["exit_code"]) == ("mine", "orders", "run", 255)

    # The service goes down, and then the job is killed with steps that it has not got.
    with job.start() as process:
        reached = freeze_after(8, job, process)
        wait_until(lambda: "The W&B run" in process.stderr(), process)
        wandb.down = True
        reached = freeze_after(reached + 4, job, process)
        wait_until(lambda: warnings_in(process.stderr()), process)
        senders = psutil.Process(process.popen.pid).children(recursive=True)
        process.popen.kill()
        assert_all_end(senders)
        assert len(senders) > 1 and len(warnings_in(process.stderr())) == 1
    wandb.down = False
    job.run(overrides={"train.stop_after_steps": reached + 2})
    assert list(wandb.runs) == [run_id]
    assert_rows_hold(found["rows"], job)

    wandb.deleted.add(run_id)
    del wandb.runs[run_id]
    assert not warnings_in(job.allowing({"train.max_steps": reached + 4}).stderr)
    (found,) = wandb.runs.values()
    assert (found["project"], found["name"], found["exit_code"]) == ("orders", "run", 0)
    assert_rows_hold(found["rows"], job)


def test_what_wandbs_client_gives_up_on_is_sent_again(tmp_path, wandb):
    job = tracked_job(tmp_path, "wandb")
    wandb.refuses_rows = True
    (warning,) = warnings_in(job.run().stderr)
    (found,) = wandb.runs.values()
    assert "take the run's data" in warning and not found["rows"]
    wandb.refuses_rows = False
    assert not warnings_in(job.run().stderr)
    assert_rows_hold(found["rows"], job)
