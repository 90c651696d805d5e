"""The Python of docs/serving.md, taken from the page."""

import re

from harness.launch import ROOT, write_jsonl
from harness.small_runs import TEMPLATE, make_job


def test_the_pages_code_answers_as_upcast_does(tmp_path, monkeypatch, capsys):
    (code,) = re.findall(r"^```python\n(.*?)^```$", (ROOT / "docs/serving.md").read_text(), re.S | re.M)
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    settings = {"output": tmp_path / "runs/quickstart", "data.chat_template": tmp_path / "chat.jinja"}
    job = make_job(
        tmp_path, settings | {"merge.after_training": True, "optimizer.learning_rate": 0.05}, chat=True
    )
    job.run()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)

    prompts = write_jsonl(
        tmp_path / "prompts.jsonl", [{"input_ids": names["prompt"]["input_ids"][0].tolist()}]
    )
    answer = job.run("generate", {"generate.prompts": prompts, "generate.max_new_tokens": 64}).json()
    assert names["ids"].tolist() == answer["ids"] and len(answer["ids"]) > 1
    assert capsys.readouterr().out.split() == answer["text"].split()
