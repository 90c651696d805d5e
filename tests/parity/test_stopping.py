"""The model stops: its end token reaches every consumer, and the report says how often it is predicted."""

import itertools
import json
import random
import shutil

import pytest
import tokenizers
import torch
import transformers
from harness import adapters, reference
from harness.examples import IGNORED, VOCABULARY, make_examples
from harness.launch import read_jsonl, write_jsonl
from harness.models import read_config, write_config
from harness.requirements import require_hub_model, require_module
from harness.text import dialogue, read_examples

BRIEF = {"train.max_steps": 2, "data.eval": None, "merge.after_training": True}
DIALOGUES = [{"messages": dialogue(f"w{n} w{n + 1}", f"w{n + 2}")} for n in range(10, 18)]
SENTENCE = "send three lamps to Paris"


def template(end, user="w4 ", assistant="w5", gap=" "):
    return (
        "{% for m in messages %}"
        f"{{{{ {user!r} if m.role == 'user' else {assistant + ' '!r} }}}}{{{{ m.content + {end + gap!r} }}}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{assistant}{{% endif %}}"
    )


def write_template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return folder / "chat_template.jinja"


def stop_tokens(folder):
    stops = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    return stops if isinstance(stops, list) else [stops]


def trained_ids(job):
    (store,) = job.settings["cache_dir"].rglob("examples.h5")
    return [example.ids for example in read_examples(store)]


@pytest.fixture
def base(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama", tokenizer=True), tmp_path / "base")


@pytest.mark.parametrize(
    ("eos", "has_generation_config", "expected"),
    [(1, True, VOCABULARY), (1, False, VOCABULARY), ([1, 3], True, [VOCABULARY, 1, 3])],
    ids=["number", "no_generation_config", "list"],
)
def test_new_end_and_pad_tokens_reach_every_consumer(
    make_job, base, tmp_path, eos, has_generation_config, expected
):
    write_config(base, read_config(base) | {"eos_token_id": eos})
    if not has_generation_config:
        (base / "generation_config.json").unlink()
    settings = {"model.special_tokens": ["<end>", "<fill>"]}
    settings |= {"model.eos_token": "<end>", "model.pad_token": "<fill>"}
    settings["data.chat_template"] = write_template(tmp_path, template("<end>"))
    job = make_job(base, BRIEF | settings, False, DIALOGUES)
    job.run(ranks=None)

    config = transformers.AutoConfig.from_pretrained(job.merged)
    assert (config.eos_token_id, config.pad_token_id) == (expected, VOCABULARY + 1)
    for folder in (job.adapter, job.merged):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (VOCABULARY, VOCABULARY + 1)
        assert tokenizer.decode([5, VOCABULARY, VOCABULARY + 1, 1, 0], skip_special_tokens=True) == "w5"
    for model in (adapters.run_card(job.adapter)["model"], reference.load_model(job.merged)):
        assert model.generation_config.eos_token_id == [VOCABULARY, 1]
        assert model.generation_config.pad_token_id == VOCABULARY + 1


def test_config_json_changes_only_where_the_run_chose_a_token(make_job, base):
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 1], "pad_token_id": 0}))
    job = make_job(base, BRIEF, adapter=False)
    chosen = job.variant("chosen", {"model.eos_token": "<unk>"})
    for run, eos in ((job, 1), (chosen, 3)):
        run.run(ranks=None)
        assert read_config(run.merged) == read_config(base) | {"eos_token_id": eos}


def test_an_adapter_in_the_working_folder_lends_no_stop_token(make_job, base, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 7}))
    job = make_job(base, BRIEF, adapter=False)
    job.run(ranks=None, cwd=tmp_path)
    assert stop_tokens(job.merged) == [1]


def test_the_stop_token_outlasts_init_from(make_job, base, tmp_path):
    settings = {
        "model.new_tokens": ["<over>"],
        "data.chat_template": write_template(tmp_path, template("<over>")),
    }
    job = make_job(base, BRIEF | settings, False, DIALOGUES)
    job.run(ranks=None)
    same_file = {"adapter.init_from": job.adapter}
    bare = same_file | dict.fromkeys(settings)
    ids = {"data.train": write_jsonl(tmp_path / "ids.jsonl", make_examples())}
    for name, verb, changes in [
        ("merged", "merge", bare),
        ("same_file_merged", "merge", same_file),
        ("same_file", "train", same_file),
        ("on_ids", "train", bare | ids),
        ("with_tokenizer", "train", bare | ids | {"model.tokenizer": job.merged}),
    ]:
        onward = job.variant(name, changes)
        onward.run(verb, ranks=None)
        assert read_config(onward.merged)["eos_token_id"] == VOCABULARY, name
        for folder in [job.adapter, onward.merged] + [onward.adapter] * (verb == "train"):
            assert stop_tokens(folder) == [VOCABULARY, 1], folder
            assert transformers.AutoTokenizer.from_pretrained(folder).encode("<over>") == [VOCABULARY]


def test_a_base_stops_where_its_own_template_ends_turns(make_job, base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"extra_special_tokens": ["w100"]})
    tokenizer.chat_template = template(" w100")
    tokenizer.save_pretrained(base)
    job = make_job(base, BRIEF, False, DIALOGUES)
    job.run("train", {"train.stop_after_steps": 1}, ranks=None)
    job.run(ranks=None)
    assert stop_tokens(job.adapter) == stop_tokens(job.merged) == [100, 1]
    assert read_config(job.merged)["eos_token_id"] == 100


@pytest.mark.parametrize("kind", ["no_end_token", "alpaca"])
def test_the_outputs_template_gives_the_trained_ids(make_job, base, tmp_path, kind):
    if kind == "alpaca":
        base = require_hub_model("distilbert/distilgpt2")
        pairs = [[turn["content"] for turn in record["messages"]] for record in DIALOGUES]
        job = make_job(base, BRIEF, False, [{"instruction": asked, "output": said} for asked, said in pairs])
    else:
        settings = {"data.chat_template": write_template(tmp_path, template(""))}
        job = make_job(base, BRIEF | settings, False, DIALOGUES)
    job.run("train", {"train.stop_after_steps": 1}, ranks=None)
    ids = trained_ids(job)
    shutil.rmtree(job.settings["cache_dir"])
    job.run(ranks=None)
    assert trained_ids(job) == ids
    for folder in (job.adapter, job.merged):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template([record["messages"] for record in DIALOGUES])["input_ids"] == ids
        assert ids[0][-1] == tokenizer.eos_token_id == stop_tokens(folder)[0]


@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
def test_a_byte_level_tokenizer_under_llamas_name_keeps_its_spaces(make_job, base, as_ids):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<pad>", "</s>", "<s>"], show_progress=False)
    backend.train_from_iterator([SENTENCE], trainer)
    backend.save(str(base / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = backend.encode(SENTENCE).ids
    job = make_job(base, BRIEF, False, [{"input_ids": [*ids, 1]} if as_ids else {"text": SENTENCE}])
    job.run(ranks=None)
    assert trained_ids(job) == [[*ids, 1]]
    for folder in (job.adapter, job.merged):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.encode(SENTENCE) == ids
        assert tokenizer.decode(ids) == SENTENCE


@pytest.mark.parametrize(
    "settings", [{}, {"adapter.trainable_token_indices": {"lm_head": [1]}}], ids=["frozen", "trained"]
)
def test_end_token_accuracy_is_that_of_transformers_on_any_ranks(make_job, base, settings):
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 3]}))
    records = make_examples(ids=[1, 1, 3, 5, 6])
    job = make_job(
        base, {"optimizer.learning_rate": 1e-2, "merge.after_training": True} | settings, False, records
    )
    job.settings["data.eval"] = job.settings["data.train"]
    log = job.run(ranks=2).stderr

    model, hits = reference.load_model(job.merged), []
    for record in records:
        top = model(torch.tensor([record["input_ids"]])).logits[0].argmax(1).tolist()
        labels = record.get("labels", record["input_ids"])[1:]
        hits += [label == token for label, token in zip(labels, top, strict=False) if label in (1, 3)]
    expected = sum(hits) / len(hits)
    assert 0 < expected < 1

    name = "eval_end_token_accuracy"
    assert read_jsonl(job.output / "metrics.jsonl")[-1][name] == job.summary()[name] == expected
    for ranks, tokens in ((1, 32), (3, 4096)):
        small = {"UPCAST_TABLE_SLICE_ROWS": 2 * ranks}
        assert (
            job.run("eval", {"train.micro_batch_tokens": tokens}, ranks=ranks, env=small).json()[name]
            == expected
        )
    for text in (log, job.run(ranks=None).stderr):
        assert f"predicts the end token at {expected:.1%}" in text
    assert "Evaluation end token accuracy" in (job.output / "report.html").read_text()
    accumulator = require_module("tensorboard.backend.event_processing.plugin_event_accumulator")
    events = accumulator.EventAccumulator(
        str(job.output / "tensorboard"), tensor_size_guidance={"scalars": 0}
    )
    events.Reload()
    assert events.Tensors("eval/end_token_accuracy")[-1].tensor_proto.float_val[0] == pytest.approx(expected)


def test_rounding_does_not_rank_an_untrained_copy_above_its_original(make_job, base):
    prompts = list(itertools.product(range(4, 64), repeat=2))
    tops = reference.load_model(base)(torch.tensor(prompts)).logits[:, -1].argmax(1)
    favourite = tops.masked_select(tops > 3).mode().values.item()
    records = [
        {"input_ids": [*prompt, VOCABULARY], "labels": [IGNORED, IGNORED, VOCABULARY]}
        for prompt, top in zip(prompts, tops, strict=True)
        if top == favourite
    ]
    settings = {
        "model.special_tokens": [{"token": "<end>", "like": f"w{favourite}"}],
        "model.eos_token": "<end>",
    }
    job = make_job(base, settings, adapter=False)
    write_jsonl(job.settings["data.eval"], records)
    for size in (1, 64):
        assert (
            job.run("eval", {"train.global_batch_size": size}, ranks=None).json()["eval_end_token_accuracy"]
            == 0
        )


def test_end_token_accuracy_is_absent_where_no_label_is_a_stop_token(make_job):
    records = [{"input_ids": [5, 1, 6], "labels": [IGNORED, IGNORED, 6]}]
    job = make_job("llama", {"train.max_steps": 1}, False, records)
    job.settings["data.eval"] = job.settings["data.train"]
    texts = [job.run(ranks=None).stderr, job.run("eval", ranks=None).stdout]
    texts += [(job.output / name).read_text() for name in ("metrics.jsonl", "summary.json")]
    assert not any("end_token_accuracy" in text or "predicts the end" in text for text in texts)


def orders():
    forms = [
        ("Send {0} to {1} in {2}.", "The {0} are on their way to {2}."),
        ("Where does {1} buy {0}? Try {2}.", "{1} buys them in {2}."),
        ("{1} of {2} wants {0}.", "Fine. I will find some {0} for {1}"),
    ]
    things = ["lamps", "pears", "chairs", "maps", "kites", "drums"]
    names = ["Ada", "Bo", "Cleo", "Dan", "Eve", "Finn", "Gus", "Hana"]
    towns = ["Paris", "Oslo", "Lima", "Cairo", "Rome"]
    records = [
        {"messages": dialogue(*(text.format(*words) for text in form))}
        for form, *words in itertools.product(forms, things, names, towns)
    ]
    random.Random(0).shuffle(records)
    return records


def test_smollm2_learns_a_new_template_and_stops_by_itself(make_job, tmp_path):
    records = orders()
    settings = {
        "model.special_tokens": [{"token": "<|end|>", "like": "<|endoftext|>"}],
        "model.eos_token": "<|end|>",
        "data.chat_template": write_template(tmp_path, template("<|end|>", "user: ", "assistant:", "\n")),
        "train.global_batch_size": 6,
        "train.max_steps": 40,
        "optimizer.learning_rate": None,
        "merge.after_training": True,
    }
    job = make_job(require_hub_model("HuggingFaceTB/SmolLM2-135M"), settings, False, records[20:])
    write_jsonl(job.settings["data.eval"], records[:20])
    job.run(ranks=None)

    generate = transformers.pipeline("text-generation", str(job.merged), dtype=torch.float32)
    prompts = [record["messages"][:1] for record in records[:20]]
    outputs = generate(prompts, max_new_tokens=24, do_sample=False, return_tensors=True)
    end = generate.tokenizer.convert_tokens_to_ids("<|end|>")
    ids = [output["generated_token_ids"] for (output,) in outputs]
    assert (
        sum(tokens[-1] == end and tokens.count(end) == 2 for tokens in ids) >= 19
    )  # the first ends the prompt
