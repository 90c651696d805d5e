"""The oracle: transformers with eager attention and no dropout, PEFT, and torch's AdamW, in fp32."""

import itertools
import math
from dataclasses import dataclass, field

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from harness.examples import IGNORED
from harness.launch import read_jsonl
from harness.models import auto_class

# The documented defaults, written out again so that a default that drifts is noticed.
DEFAULTS = {
    "train.global_batch_size": 16,
    "train.epochs": 1,
    "train.max_steps": None,
    "optimizer.learning_rate": 2e-4,
    "optimizer.betas": [0.9, 0.999],
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0,
    "optimizer.max_grad_norm": 1.0,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_steps": 0,
}


def load_model(folder, adapter=None, dtype=torch.float32, rows=None):
    """The model in `folder`, whole and with nothing left over, grown to `rows` tokens, under `adapter`."""
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": dtype}
    model, report = auto_class(config).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), f"{folder} does not load cleanly: {report}"
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.eval()


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def forward(model, records):
    """Logits [tokens, vocabulary] and targets [tokens] at the supervised positions of a padded batch."""
    if len(records) > 1 and "longrope" in str(getattr(model.config, "rope_parameters", "")):
        # The longest example of a batch would choose the frequencies for all of them.
        return tuple(map(torch.cat, zip(*(forward(model, [record]) for record in records), strict=True)))

    def padded(rows, value):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    inputs = [record["input_ids"] for record in records]
    labels = padded([record.get("labels", record["input_ids"]) for record in records], IGNORED)
    batch = {"input_ids": padded(inputs, 0), "attention_mask": padded([[1] * len(row) for row in inputs], 0)}
    if model.config.is_encoder_decoder:
        logits = model(**batch, labels=labels, use_cache=False).logits
    else:
        logits, labels = model(**batch, use_cache=False).logits[:, :-1], labels[:, 1:]
    return logits[labels != IGNORED], labels[labels != IGNORED]


def loss(model, records):
    logits, targets = forward(model, records)
    return torch.nn.functional.cross_entropy(logits.double(), targets)


@torch.no_grad()
def evaluate(model, records):
    """(mean loss, supervised tokens)"""
    logits, targets = forward(model, records)
    return torch.nn.functional.cross_entropy(logits.double(), targets).item(), len(targets)


@dataclass
class Trajectory:
    base: object  # the folder of the model that was trained on
    model: torch.nn.Module  # after the last step
    start: dict  # the trainable tensors before the first
    losses: list = field(default_factory=list)
    grad_norms: list = field(default_factory=list)
    learning_rates: list = field(default_factory=list)


def _split_tied_factors(model):
    """PEFT ties a head's LoRA to the embedding's by aliasing memory, but gives each side its own gradient.

    Returns the distinct parameters by name, and (owner, transposed alias) pairs that share a gradient.
    """
    owners, distinct, aliases = {}, {}, []
    for name, parameter in trainable(model).items():
        owner = owners.setdefault(parameter.data_ptr(), parameter)
        if owner is parameter:
            distinct[name] = parameter
        else:
            aliases.append((owner, parameter))
    return distinct, aliases


def _make_optimizer(model, parameters, settings, steps):
    def decays(name):
        module = model.get_submodule(name.rpartition(".")[0])
        return "bias" not in name and "Norm" not in type(module).__name__

    groups = [
        {
            "params": [value for name, value in parameters.items() if decays(name) == wanted],
            "weight_decay": rate,
        }
        for wanted, rate in [(True, settings["optimizer.weight_decay"]), (False, 0)]
    ]
    optimizer = torch.optim.AdamW(
        groups, settings["optimizer.learning_rate"], settings["optimizer.betas"], settings["optimizer.eps"]
    )
    warmup = settings["optimizer.warmup_steps"]
    warmup = warmup if warmup >= 1 else math.ceil(steps * warmup)
    schedule = settings["optimizer.schedule"].replace("constant", "constant_with_warmup")
    return optimizer, transformers.get_scheduler(schedule, optimizer, warmup, steps)


def settings_of(job):
    settings = DEFAULTS | {key: value for key, value in job.settings.items() if value is not None}
    assert settings["data.shuffle"] is False
    return settings


def train(job, base=None, load=load_model, loss=loss, make_optimizer=_make_optimizer, batches=None):
    """Does what `job` describes, in file order or on `batches`. `base` replaces its model."""
    settings = settings_of(job)
    base = base or settings["model.path"]
    model = load(base, settings.get("adapter.init_from"))
    if batches is None:
        records, size = read_jsonl(settings["data.train"]), settings["train.global_batch_size"]
        batches = [records[first : first + size] for first in range(0, len(records), size)]
    steps = settings["train.max_steps"] or settings["train.epochs"] * len(batches)

    parameters, aliases = _split_tied_factors(model)
    optimizer, scheduler = make_optimizer(model, parameters, settings, steps)
    result = Trajectory(
        base, model, {name: value.detach().clone() for name, value in trainable(model).items()}
    )
    for batch in itertools.islice(itertools.cycle(batches), steps):
        model.zero_grad()
        value = loss(model, batch)
        value.backward()
        for owner, alias in aliases:
            owner.grad += alias.grad.T
        norm = torch.nn.utils.clip_grad_norm_(
            parameters.values(), settings["optimizer.max_grad_norm"] or math.inf
        )
        result.losses.append(value.item())
        result.grad_norms.append(norm.item())
        result.learning_rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return result
