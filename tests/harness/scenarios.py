"""One run that covers several numbers of ranks: it stops, and goes on with other free settings."""

from harness import compare, reference

POISON = {"UPCAST_POISON_BUFFERS": 1}  # a released gather buffer is filled with NaN
SLICED = POISON | {"UPCAST_TABLE_SLICE_ROWS": 40}  # even a tiny vocabulary becomes several stages

# A leg is (ranks, overrides, environment). None of them may change the result.
ONE = (1, {"train.recompute": False}, POISON)
TWO = (2, {"train.recompute": False, "train.micro_batch_tokens": 1}, POISON)
THREE = (3, {"train.recompute": True, "train.micro_batch_tokens": 32}, SLICED)
ONE_RECOMPUTING = (1, {"train.recompute": True, "train.micro_batch_tokens": 24}, SLICED)


def resident(size, overrides=None, ranks=None):
    """A leg whose experts are divided among `size` ranks, which are all of them unless `ranks` is given."""
    return ranks or size, {"parallel.expert_size": size} | (overrides or {}), POISON


def train_in_legs(job, *legs):
    """Splits the job's steps evenly over the legs. Returns the last one's result."""
    steps = job.settings["train.max_steps"]
    for number, (ranks, overrides, env) in enumerate(legs, 1):
        stop = {} if number == len(legs) else {"train.stop_after_steps": steps * number // len(legs)}
        result = job.run("train", overrides | stop, ranks=ranks, env=env)
    return result


def check_train_resume_merge(job, *legs, base=None):
    """Every step, the exported adapter and the merged model agree with the oracle, which never stopped."""
    job.settings["merge.after_training"] = True
    result = train_in_legs(job, *legs)
    compare.assert_parity(job, reference.train(job, base))
    compare.assert_merged(job, base)
    return result
