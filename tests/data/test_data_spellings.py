"""Random dialogues, in every supported spelling and file format, lose no word and get transformers' ids."""

import csv
import json
import os
import random
import re
from itertools import count

import pytest
from harness import chat_templates as templates
from harness.requirements import require_module
from harness.text import build

SEEDS = range(int(os.environ.get("UPCAST_DIALOGUE_SEEDS", 4)))
# What each template has a place for, and the name under which it reads reasoning.
HABITS = {
    "LLAMA_3": ({"tools", "calls"}, None),
    "QWEN_3": ({"tools", "calls", "text beside calls", "several calls"}, "reasoning_content"),
    "GEMMA": (set(), None),
    "MISTRAL": ({"tools", "calls", "several calls"}, None),
    "DEEPSEEK_R1": ({"calls", "several calls"}, "inline"),
    "GPT_OSS": ({"tools", "calls"}, "thinking"),
}
WORD = re.compile(r"w\d+x")


def make_dialogue(rng, habits, has_reasoning):
    """Turns of role, text, why, calls and learn. Every word is different."""
    numbers = count()

    def words():
        oddities = ["", " é世🙂", ' "q", a\\b;', "\nnext"]
        return " ".join(f"w{next(numbers)}x" for _ in range(rng.randint(1, 3))) + rng.choice(oddities)

    def turn(role, text, calls=(), learn=True):
        why = words() if role == "assistant" and has_reasoning and rng.random() < 0.6 else ""
        return {"role": role, "text": text, "why": why, "calls": list(calls), "learn": learn}

    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    functions = [
        {"name": f"w{next(numbers)}x", "description": words(), "parameters": schema} for _ in range(2)
    ]
    has_calls = "calls" in habits and rng.random() < 0.6
    turns = [turn("system", words())] if rng.random() < 0.5 else []
    for left in reversed(range(rng.choice([1, 1, 2, 3, 8]))):
        turns.append(turn("user", words()))
        # Mistral's system prompt is lost once a tool's result is the last turn.
        if (
            has_calls
            and rng.random() < 0.6
            and (left or habits != HABITS["MISTRAL"][0] or turns[0]["role"] != "system")
        ):
            called = functions[: rng.randint(1, 2) if "several calls" in habits else 1]
            calls = [{"name": function["name"], "arguments": {"port": words()}} for function in called]
            text = words() if "text beside calls" in habits and rng.random() < 0.5 else ""
            turns += [turn("assistant", text, calls), *(turn("tool", words()) for _ in calls)]
        turns.append(turn("assistant", words(), learn=not left or rng.random() < 0.8))
    return turns, functions if has_calls and "tools" in habits else []


def envelope(function):
    return {"type": "function", "function": function}


def as_openai(rng, turns, tools):
    name, mark = (
        rng.choice(["reasoning_content", "thinking", "reasoning"]),
        rng.choice(["weight", "train", "loss"]),
    )
    part = rng.choice([None, "text", "input_text"])
    messages = []
    for turn in turns:
        text = [{"type": part, "text": turn["text"]}] if part else turn["text"]
        message = {"role": turn["role"], "content": text if turn["text"] else None}
        if turn["calls"]:
            message["tool_calls"] = [
                envelope({**c, "arguments": json.dumps(c["arguments"], ensure_ascii=False)})
                for c in turn["calls"]
            ]
        messages.append(
            message | ({name: turn["why"]} if turn["why"] else {}) | ({} if turn["learn"] else {mark: 0})
        )
    return {"messages": messages, **rng.choice([{"tools": list(map(envelope, tools))}, {"functions": tools}])}


def as_trl(rng, turns, tools):
    """Only the completion is learned, so the prompt ends at the first answer."""
    messages = as_openai(rng, turns, tools)["messages"]
    first = next(n for n, turn in enumerate(turns) if turn["role"] == "assistant")
    return {
        "prompt": messages[:first],
        "completion": messages[first:],
        "tools": json.dumps([envelope(t) for t in tools]),
    }


def as_share_gpt(_, turns, tools):
    speakers = {"user": "human", "assistant": "gpt", "tool": "observation"}
    record = {"conversations": [], "tools": json.dumps(tools)}
    for turn in turns:
        if turn["role"] == "system":
            record["system"] = turn["text"]
            continue
        marks = {} if turn["learn"] else {"train": False}
        why = f"<think>{turn['why']}</think>" if turn["why"] else ""
        if turn["text"]:
            reasoning = {"reasoning": turn["why"]} if turn["why"] and not turn["calls"] else {}
            record["conversations"].append(
                {"from": speakers[turn["role"]], "value": turn["text"], **marks, **reasoning}
            )
        if turn["calls"]:
            record["conversations"].append(
                {"from": "function_call", "value": why + json.dumps(turn["calls"])}
            )
    return record


def as_swift(_, turns, tools):
    messages = []
    for turn in turns:
        role = "tool_response" if turn["role"] == "tool" else turn["role"]
        why = {"reasoning_content": turn["why"]} if turn["why"] else {}
        if turn["text"] or why:
            messages.append(
                {"role": role, "content": turn["text"], **why, **({} if turn["learn"] else {"loss": False})}
            )
        messages += [{"role": "tool_call", "content": json.dumps(call)} for call in turn["calls"]]
    return {"messages": messages, "tools": [json.dumps(envelope(tool)) for tool in tools]}


def as_llama_factory(_, turns, tools):
    def message(turn):
        parts = [
            ("reasoning", turn["why"]),
            ("text", turn["text"]),
            *(("tool_call", json.dumps(c)) for c in turn["calls"]),
        ]
        content = [{"type": kind, "value": value} for kind, value in parts if value]
        return {
            "role": turn["role"],
            "content": content,
            "loss_weight": float(turn["role"] == "assistant" and turn["learn"]),
        }

    return {"messages": list(map(message, turns)), "tools": json.dumps([envelope(tool) for tool in tools])}


def as_anthropic(_, turns, tools):
    def message(turn):
        if turn["role"] == "tool":
            return {"role": "user", "content": [{"type": "tool_result", "content": turn["text"]}]}
        parts = [
            {"type": kind, kind: turn[key]}
            for kind, key in (("thinking", "why"), ("text", "text"))
            if turn[key]
        ]
        parts += [
            {"type": "tool_use", "name": call["name"], "input": call["arguments"]} for call in turn["calls"]
        ]
        return {"role": turn["role"], "content": parts, **({} if turn["learn"] else {"masked": True})}

    described = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]} for t in tools
    ]
    return {"messages": list(map(message, turns)), "tools": described}


def as_responses(_, turns, tools):
    items = []
    for turn in turns:
        if turn["why"]:
            items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": turn["why"]}]})
        if turn["role"] == "tool":
            items.append({"type": "function_call_output", "output": turn["text"]})
        elif turn["text"]:
            content = [{"type": "output_text", "text": turn["text"]}]
            items.append(
                {
                    "type": "message",
                    "role": turn["role"],
                    "content": content,
                    **({} if turn["learn"] else {"weight": 0}),
                }
            )
        for call in turn["calls"]:
            items.append(
                {
                    "type": "function_call",
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                }
            )
    return {"messages": items, "tools": [{"type": "function", **tool} for tool in tools]}


SPELLINGS = [as_openai, as_trl, as_share_gpt, as_swift, as_llama_factory, as_anthropic, as_responses]


def write(path, records):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=1, ensure_ascii=False), encoding="utf-16")
    else:
        names = list(dict.fromkeys(name for record in records for name in record))
        rows = [{name: record.get(name) for name in names} for record in records]
        if path.suffix == ".csv":
            with path.open("w", encoding="utf-8-sig", newline="") as file:
                cells = (
                    [v if v is None or isinstance(v, str) else json.dumps(v) for v in row.values()]
                    for row in rows
                )
                csv.writer(file).writerows([names, *cells])
        else:  # pads every object with the others' fields
            table = require_module("pyarrow").Table.from_pylist(rows)
            require_module("pyarrow.parquet").write_table(table, path)
    return path


def expected_text(name, turns, tools):
    """transformers' rendering of the usual form, but for the last answer where the prompt differs from it."""
    template, reasoning_name = getattr(templates, name), HABITS[name][1]
    messages = []
    for turn in turns:
        message = {"role": turn["role"], "content": turn["text"]}
        if turn["calls"] and name == "DEEPSEEK_R1":
            calls = [
                {**call, "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
                for call in turn["calls"]
            ]
            message |= {"content": None, "tool_calls": list(map(envelope, calls))}
        elif turn["calls"]:
            message["tool_calls"] = list(map(envelope, turn["calls"]))
        messages.append(message | ({reasoning_name: turn["why"]} if turn["why"] else {}))
    if name == "GEMMA" and messages[0]["role"] == "system":
        system = messages.pop(0)["content"]
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"
    options = {"tools": list(map(envelope, tools)) or None}
    if name not in ("DEEPSEEK_R1", "MISTRAL"):
        return templates.transformers_text(template, messages, **options)
    prompt = templates.transformers_text(template, messages[:-1], add_generation_prompt=True, **options)
    why = turns[-1]["why"]
    block = "" if name == "MISTRAL" else f"{why}\n</think>\n\n" if why else "</think>\n\n"
    return f"{prompt}{block}{turns[-1]['text']}<|turn|>"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", HABITS)
def test_no_word_is_lost_and_the_ids_are_transformers(tmp_path, name, seed):
    habits, reasoning_name = HABITS[name]
    rng = random.Random(f"{name} {seed}")
    for number, spelling in enumerate(SPELLINGS):
        dialogues = [make_dialogue(rng, habits, bool(reasoning_name)) for _ in range(4)]
        # One seed for all, because a column of a Parquet file has one type.
        choices = rng.random()
        records = [spelling(random.Random(choices), *dialogue) for dialogue in dialogues]
        ending = (".jsonl", ".json", ".csv", ".parquet")[(seed + number) % 4]
        built = build(
            write(tmp_path / f"data{ending}", records), templates.tokenizer_for(getattr(templates, name))
        )
        assert len(built.examples) == len(dialogues) and "does not use" not in built.notes

        for index, (turns, tools) in enumerate(dialogues):
            where = f"{spelling.__name__}, {ending}, record {index}"
            expected = expected_text(name, turns, tools)
            assert built.text(index) == expected, where
            assert built.examples[index].ids == templates.transformers_ids(expected), where

            def words(chosen, keys):
                return set(WORD.findall(json.dumps([[turn[key] for key in keys] for turn in chosen])))

            answers = [turn for turn in turns if turn["role"] == "assistant" and turn["learn"]]
            last_reasoning = words(turns[-1:], ["why"])
            shown = set(WORD.findall(built.text(index)))
            learned = set(WORD.findall(" ".join(built.supervised(index))))
            assert shown >= words(turns, ["text", "calls"]) | last_reasoning | set(
                WORD.findall(str(tools))
            ), where
            assert learned >= words(answers, ["text", "calls"]) | last_reasoning, where
            assert learned <= words(answers, ["text", "calls", "why"]), where
            assert len(built.supervised(index)) == len(answers), where
