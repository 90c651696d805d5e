"""The time that `upcast plan` estimates, and its choice of expert size, on the models of bench/sizing.py."""

import functools
import sys

import pytest
from harness.launch import PROGRAM, ROOT, Process, run

sys.path.append(str(ROOT / "bench"))
import sizing

PRINTED = 0.01  # two times of three digits each are compared
# As published: the parameters that a token meets, and the bytes of the weights. For a model in fp8,
# that is its number of parameters.
PUBLISHED = {
    "DeepSeek-V3": (36.7e9, 671e9),
    "Kimi K2": (32e9, 1026.5e9),
    "gpt-oss-120b": (5.13e9, 60.8 * 2**30),
    "MiniMax-M2": (10e9, 230e9),
}


@functools.cache
def plan(name, ranks, *words):
    return sizing.plan(PROGRAM, sizing.MODELS[name], ranks, *words)


def seconds(ranks, *options):
    """With a fixed expert size, since the speeds could change the choice."""
    return plan("gpt-oss-120b", ranks, "parallel.expert_size=1", *options).seconds()


@pytest.mark.parametrize("ranks", [1, 64])
def test_the_time_is_called_an_estimate(ranks):
    assert "Time of an update, an estimate for 400 TFLOP/s" in plan("gpt-oss-120b", ranks).text


def test_the_range_is_from_whole_overlap_to_none():
    compute, traffic, least, most = seconds(16)
    assert least == max(compute, traffic)
    assert most == pytest.approx(compute + traffic, rel=PRINTED)


def test_only_a_second_micro_batch_hides_the_all_to_alls():
    words = ["parallel.expert_size=8", "train.recompute=true"]
    two, one = (plan("gpt-oss-120b", 8, *words, f"train.micro_batch_tokens={n}") for n in (4096, 8192))
    assert "two at a time" in two.text and "two at a time" not in one.text
    assert two.seconds()[2] == two.seconds()[0] == one.seconds()[0] < one.seconds()[2]
    assert "4096 tokens, two at a time" in plan("gpt-oss-120b", 8, *words).text


def test_twice_the_flops_halve_the_compute():
    compute, traffic, *_ = seconds(16)
    assert seconds(16, "--tflops=800")[:2] == pytest.approx([compute / 2, traffic], rel=PRINTED)


def test_one_node_uses_only_its_links():
    compute, traffic, *_ = seconds(8)
    faster = seconds(8, "--link-speed=700", "--network-speed=1")
    assert faster[:2] == pytest.approx([compute, traffic / 2], rel=PRINTED)


def test_tokens_that_leave_the_node_go_at_the_network_s_speed():
    result = plan("gpt-oss-120b", 16, "parallel.expert_size=16", "--network-speed=0.1")
    assert "0.1 GB/s between nodes" in result.text
    # Of the 15 other ranks, 8 are on the other node. The gradients add little.
    crossing = result.gib("all-to-all") * sizing.GIB * 8 / 15
    assert result.seconds()[1] == pytest.approx(crossing / 0.1e9, rel=0.02)


@pytest.mark.parametrize(
    ("option", "value", "unit"),
    [
        ("--tflops", "0", "TFLOP/s"),
        ("--tflops", "nan", "TFLOP/s"),
        ("--link-speed", "-350", "GB/s"),
        ("--network-speed", "400Gb", "GB/s"),
    ],
)
def test_a_bad_speed_is_refused_by_name(tmp_path, option, value, unit):
    config = ROOT / "configs" / "gpt-oss-120b.yaml"
    words = ["--gpu-memory=80", f"{option}={value}", f"model.path={tmp_path}"]
    error = run("plan", config, *words, ranks=None, status=2, cwd=tmp_path).stderr
    assert f"{option} is '{value}', and must be a positive number of {unit}" in error


@pytest.mark.parametrize("name", sizing.MODELS)
def test_compute_and_bytes_agree_with_the_published_sizes(name):
    """Within 5% and 1%. Examples are short, so that attention adds next to nothing."""
    active, size = PUBLISHED[name]
    result = plan(name, 1, "data.max_length=64", "train.recompute=false", "--tflops=1")
    assert result.seconds() == [pytest.approx(4 * active * sizing.EXAMPLES * 64 / 1e12, rel=0.05)]
    assert result.gib("base") * sizing.GIB == pytest.approx(size, rel=0.01)


def test_auto_leaves_the_node_only_when_the_experts_do_not_fit_in_it():
    small, large = plan("gpt-oss-120b", 64), plan("DeepSeek-V3", 64)
    assert "It fits" in small.text and small.ranks_that("divide") in (2, 4, 8)
    assert "It fits" in large.text and large.ranks_that("divide") > 8
    assert "does not fit" in plan("DeepSeek-V3", 64, "parallel.expert_size=8").text


def test_the_script_prints_a_table():
    options = ["--models", "gpt-oss-120b", "--ranks", "1", "8", f"--program={PROGRAM}"]
    with Process([sys.executable, ROOT / "bench" / "sizing.py", *options]) as process:
        title, _, header, _, *rows = process.wait().stdout.strip().splitlines()
    assert title == "### gpt-oss-120b"
    assert ["does not fit" in row for row in rows] == [True, True, False, False]
    assert all(row.count("|") == header.count("|") for row in rows)
