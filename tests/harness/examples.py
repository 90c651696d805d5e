"""Records in transformers' convention: labels are unshifted, and -100 is ignored."""

import random

IGNORED = -100
SPECIAL_TOKENS = ["<pad>", "</s>", "<s>", "<unk>"]
VOCABULARY = 101


def make_examples(count=14, seed=0, seq2seq=False, shortest=3, longest=30, ids=None):
    """Lengths and masks are uneven, so a loss averaged per example, micro-batch or rank is visibly wrong."""
    rng = random.Random(seed)
    ids = ids or range(len(SPECIAL_TOKENS), VOCABULARY)
    records = []
    for index in range(count):
        inputs = rng.choices(ids, k=rng.randint(shortest, longest))
        if seq2seq:
            labels = rng.choices(ids, k=rng.randint(1, max(1, longest // 2)))
        else:
            prompt = rng.randrange(len(inputs))
            labels = [IGNORED] * prompt + inputs[prompt:]
        if index % 3 == 1 and len(labels) > 4:
            labels[-3] = IGNORED
        unlabelled = index % 5 == 4 and not seq2seq
        records.append({"input_ids": inputs} if unlabelled else {"input_ids": inputs, "labels": labels})
    return records
