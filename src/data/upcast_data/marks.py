"""Fields that say what to learn, or that the record is not a plain example, under the names in common use."""

from __future__ import annotations

import re

from . import Json, RecordError, brief, to_ignore
from .values import as_flag, decoded, is_given

# Each is true, or 1, where the text is to be learned.
_LEARN = {
    *("weight", "loss_weight", "loss_scale", "loss", "has_loss", "compute_loss", "calculate_loss"),
    *("loss_mask", "step_loss_mask", "train", "training", "trainable", "train_on", "learn", "supervise"),
    *("supervised",),
}
_SKIP = frozenset(["masked", "mask_loss", "no_loss", "ignore_loss", "skip_loss"])
_UNCLEAR = frozenset(["mask"])  # some tools mask what is learned, and others what is not
_MEDIA = {
    *("image", "images", "image_url", "image_urls", "image_path", "pixel_values", "video", "videos"),
    *("video_url", "audio", "audios", "audio_url", "input_audio"),
}
_INLINE_IMAGE = re.compile(r"<img>[^<>\s]+\.(?:jpe?g|png|webp|gif|bmp)</img>")  # ms-swift's and Qwen-VL's
_JUDGEMENTS = {
    *("label", "labels", "kto_tag", "preference", "chosen", "rejected", "chosen_ids", "rejected_ids"),
    *("chosen_response", "rejected_response", "rejected_messages", "response_chosen"),
    *("response_rejected",),
}
_MARKS = _LEARN | _SKIP | _UNCLEAR


def take_mark(fields: Json, owner: str) -> bool | None:
    """Removes the marks from `fields`. Whether they ask to learn the text; None if there are none."""
    marks = []
    for name in sorted(_MARKS.intersection(fields)):
        value = fields.pop(name)
        if not is_given(value):
            continue
        if name in _UNCLEAR:
            raise RecordError(
                f"{owner} has the field {brief(name)}, which may mark what to learn or what to skip. Write "
                f'"train": false on the turns to skip. {to_ignore(name)}'
            )
        if (flag := as_flag(value)) is None:
            raise RecordError(
                f"{owner} has {brief(name)}: {brief(value)}, and text is either learned (true or 1) or not "
                f"(false or 0). {to_ignore(name)}"
            )
        marks.append(flag != (name in _SKIP))
    return all(marks) if marks else None


def refuse_media(fields: Json, owner: str) -> None:
    for name in sorted(_MEDIA.intersection(fields)):
        if is_given(decoded(fields[name])):
            raise RecordError(
                f"{owner} has the field {brief(name)}, and Upcast trains on text alone, so the answer would "
                f"be learned without it. {to_ignore(name)}"
            )


def refuse_inline_image(text: str) -> None:
    if found := _INLINE_IMAGE.search(text):
        raise RecordError(
            f"a question refers to the image {brief(found[0])}, and Upcast trains on text alone. "
            + to_ignore("images")
        )


def refuse_judgements(fields: Json, owner: str) -> None:
    found = [name for name in sorted(_JUDGEMENTS.intersection(fields)) if is_given(decoded(fields[name]))]
    if found:
        names = " and ".join(map(brief, found))
        raise RecordError(
            f"{owner} has {names}, as preference and classification data do. Supervised training would "
            "learn its text as right, whatever that says. Keep only the examples to learn, or map the answer "
            f"in data.columns. To leave it out on purpose, add {names} to data.ignore."
        )
