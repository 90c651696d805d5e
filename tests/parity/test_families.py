"""Each dense family trains, resumes and merges as transformers and PEFT do."""

import pytest
from harness.scenarios import ONE, ONE_RECOMPUTING, THREE, TWO, check_train_resume_merge

# Of ten steps, the fourth and the eighth have two examples, so a third rank then has none.
LEGS = {
    "llama": [ONE, TWO, THREE],
    "mistral": [THREE, ONE_RECOMPUTING, TWO],
    "qwen2": [TWO, THREE, ONE],
    "qwen3": [ONE_RECOMPUTING, THREE, TWO],
    "olmo2": [ONE, THREE, ONE_RECOMPUTING],
    "gpt2": [TWO, ONE, THREE],
    "opt": [ONE, THREE],
    "opt_post_norm": [THREE, ONE],
    "gemma": [THREE, ONE],
    "gemma2": [ONE, THREE],
    "gemma3": [THREE, ONE],
    "t5": [ONE, THREE],
    "flan_t5": [THREE, ONE],
    # Other settings and files of the families above.
    "llama_tied": [THREE],
    "llama3_rope": [TWO],
    "llama_linear_rope": [ONE_RECOMPUTING],
    "llama_yarn_rope": [ONE],
    "gpt2_bare": [ONE_RECOMPUTING],
    "gemma3_v4": [ONE_RECOMPUTING],
    "flan_t5_v5": [ONE_RECOMPUTING],
}


@pytest.mark.parametrize("family", LEGS)
@pytest.mark.quick
def test_family_matches_peft(make_job, family):
    check_train_resume_merge(make_job(family), *LEGS[family])


@pytest.mark.parametrize(("family", "dtype"), [("llama_tied", "bf16"), ("gpt2", "fp16"), ("gemma2", "bf16")])
def test_16_bit_base_with_fp32_compute_is_exact(make_job, tiny_model, family, dtype):
    check_train_resume_merge(make_job(tiny_model(family, dtype), {"merge.dtype": "fp32"}), TWO)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "opt_post_norm", "flan_t5"])
def test_reference_kernels_match_peft(make_job, family):
    check_train_resume_merge(make_job(family, {"parallel.kernels": "reference"}), ONE_RECOMPUTING)
