"""The text of one dialogue, and the characters of it that are learned."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from . import Json, RecordError, Span, outside, to_ignore
from .adapt import as_message, split_reasoning, without_tags
from .layouts import has_added_end_token
from .lost_words import require_every_word
from .messages import Turn
from .template import Template
from .turn_finder import Dialogue
from .values import Notes


class Rendering:
    """Each assistant's turn of `turns` says whether it is learned."""

    def __init__(
        self, template: Template, turns: list[Turn], tools: list[Json], notes: Notes, learns_all: bool
    ):
        self._template = template
        self._turns = turns
        self._tools = tools
        self._notes = notes
        self._learns_all = learns_all
        self._answers = [n for n, turn in enumerate(turns) if turn.role == "assistant" and turn.learn]
        # The answer that is being generated, as the template sees it. The others are history.
        self._last = self._answers[-1] if self._answers else -1
        is_history = any(turn.role == "assistant" for turn in turns[self._last + 1 :])
        if is_history and not (turns[0].role == "system" and template.shows_system_only_in_prompts):
            self._last = -1
        adapted = [
            as_message(turn, template, notes, bool(turn.learn), n == self._last)
            for n, turn in enumerate(turns)
        ]
        self._dialogue = Dialogue(template, [message for message, _ in adapted], tools)
        # What follows the dialogue's text, if the last answer had to be built on the generation prompt.
        self._built = ""
        self._built_length = 0  # without what the template puts after the end token
        if self._last > 0:
            self._build_on_prompt(adapted[self._last][1])
        self._text = self._dialogue.text + self._built

    def finish(self, end_tokens: Counter[str]) -> tuple[str, list[Span]]:
        require_every_word(self._template, self._shown(), self._last, self._tools, self._text)
        unlearned = [n for n, turn in enumerate(self._turns) if turn.role == "assistant" and not turn.learn]
        partial = [n for n in self._answers if self._turns[n].skipped]
        skipped = [part for n, span in self._spans_by_turn(partial) for part in self._skipped_parts(n, span)]
        self._count_end_tokens(end_tokens)
        self._notes["empty answers"] += sum(
            not (self._turns[n].content or "").strip() and not self._turns[n].calls for n in self._answers
        )
        if self._learns_all:
            unlearned_text = self._spans(unlearned) + self._other_turns(False) + skipped
            return self._text, outside(unlearned_text, len(self._text))
        spans = self._spans(self._answers)
        if len(spans) == len(self._answers):
            self._notes["earlier answers without their reasoning, which the chat template drops"] += sum(
                n != self._last and self._reasoning(n) not in self._text[start:end]
                for n, (start, end) in zip(self._answers, spans, strict=True)
            )
        learned = spans + self._other_turns(True)
        if len(learned) > len(spans) or skipped:
            learned = outside(outside(learned, len(self._text)) + skipped, len(self._text))
        return self._text, learned

    def _build_on_prompt(self, withheld: str) -> None:
        """Inference shows the generation prompt, so the last answer must follow that, with its reasoning."""
        last, whole = self._last, self._dialogue
        opening, closing = self._template.tags
        is_followed = last + 1 < len(self._turns)
        prompt = whole.prompt_for(last)
        reasoning = self._reasoning(last)
        opens = prompt.text.rstrip().endswith(opening)
        if whole.text.startswith(prompt.text) and not withheld:
            keeps_reasoning = not is_followed or whole.text.find(reasoning, len(prompt.text)) >= 0
            if keeps_reasoning and (not opens or whole.text.find(closing, len(prompt.text)) >= 0):
                return
        if is_followed and any(
            turn.learn or (self._learns_all and turn.learn is None) for turn in self._turns[last + 1 :]
        ):
            return
        finished = whole.ending_with(last)
        span = finished.span(last)
        if span is None:
            return
        _, lacking = finished.start(last)
        answer, after = finished.text[span[0] : span[1]], finished.text[span[1] :]
        if withheld:
            if prompt.text.rstrip().endswith(closing):
                raise RecordError(
                    "the answer has reasoning, and the chat template's prompt has closed its block. Turn "
                    f"reasoning on in data.template_kwargs. {to_ignore('reasoning')}"
                )
            answer = withheld + re.sub(rf"\A\s*({re.escape(opening)}\s*)?{re.escape(closing)}\s*", "", answer)
        content = (finished.messages[last]["content"] or "").strip()
        if opens:
            is_written = (
                answer.lstrip().startswith(opening) or content.startswith(opening) or closing in answer
            )
            answer = (
                answer.lstrip().removeprefix(opening) if is_written else f"{closing}\n\n{answer.lstrip()}"
            )
            answer = answer.lstrip() if prompt.text[-1].isspace() else answer
        elif lacking and not withheld:
            is_inserted = answer.lstrip().startswith(content) if content else closing in lacking
            if reasoning or not is_inserted:  # it opens this turn otherwise than a plain answer
                self._dialogue = finished
                return
            answer = answer.lstrip()
        self._dialogue, self._built, self._built_length = prompt, answer + after, len(answer)

    def _reasoning(self, number: int) -> str:
        turn = self._turns[number]
        return without_tags(
            turn.reasoning or split_reasoning(turn.content or "", self._template)[0], self._template
        )

    def _shown(self) -> list[Turn]:
        """Turns after the last answer teach nothing, and may have been left out."""
        return self._turns[: len(self._dialogue.messages) + bool(self._built)]

    def _spans(self, answers: list[int]) -> list[Span]:
        start = len(self._dialogue.text)
        built = [(start, start + self._built_length)] if self._built and self._last in answers else []
        return self._dialogue.spans([n for n in answers if n < len(self._dialogue.messages)]) + built

    def _spans_by_turn(self, answers: list[int]) -> Iterator[tuple[int, Span]]:
        spans = self._spans(answers)
        if len(spans) != len(answers):
            raise RecordError("a turn is marked in part, and the chat template gives it several blocks.")
        return zip(answers, spans, strict=True)

    def _skipped_parts(self, number: int, span: Span) -> list[Span]:
        """`span` holds the turn's content."""
        turn = self._turns[number]
        content = turn.content or ""
        words = content.strip()
        # The reasoning before it may quote it, and so may a call after it.
        start, end = span
        reasoning = without_tags(turn.reasoning, self._template)
        if reasoning and (at := self._text.find(reasoning, start, end)) >= 0:
            start = at + len(reasoning)
        if (
            turn.role == "assistant"
            and (token := self._dialogue.final_token(self._text, end))
            and token not in words
        ):
            end = self._text.rfind(token, start, end)
        at = (self._text.find if turn.calls else self._text.rfind)(words, start, end)
        if at < 0:
            raise RecordError(
                f"turn {number + 1} is marked in part, and the chat template rewrites its text."
            )
        origin = at - (len(content) - len(content.lstrip()))
        return [(max(origin + start, at), min(origin + end, at + len(words))) for start, end in turn.skipped]

    def _other_turns(self, learn: bool) -> list[Span]:
        """The words that marks on turns other than the assistant's ask to learn, or not to."""
        marked = {
            number: turn.content
            for number, turn in enumerate(self._shown())
            if turn.role != "assistant"
            and turn.content
            and (turn.learn is learn or (turn.learn and turn.skipped))
        }
        spans = []
        offsets = {number: len(content) - len(content.lstrip()) for number, content in marked.items()}
        starts = self._dialogue.positions(offsets) if marked else {}
        if starts.keys() != marked.keys():
            raise RecordError(
                "a turn that is not the assistant's is marked, and the chat template rewrites it."
            )
        for number, start in starts.items():
            end = start + len(marked[number].strip())
            skipped = (
                self._skipped_parts(number, (start, end)) if self._turns[number].learn else [(start, end)]
            )
            spans += outside([(0, start), *skipped], end) if learn else skipped
        return spans

    def _count_end_tokens(self, end_tokens: Counter[str]) -> None:
        """They come from the template's own habits, since an answer may end in any token."""
        template, count = self._template, len(self._shown())
        for number in self._answers:
            if self._turns[number].calls:
                if has_added_end_token(template.source):
                    raise _endless("a tool call")
                tokens = {template.call_end_token}
            elif template.after_answer is not None:
                earlier = template.earlier_end_token
                is_used = earlier and (number + 1 < count or earlier in template.after_answer)
                tokens = {
                    template.end_token,
                    earlier if is_used and earlier not in template.inner_tokens else None,
                }
            elif number + 1 == count:
                tokens = {self._dialogue.final_token(self._text)}
                if None in tokens:
                    raise _endless("its last answer")
            else:
                continue
            end_tokens.update(sorted(filter(None, tokens), key=lambda token: token != template.end_token))


def _endless(what: str) -> RecordError:
    return RecordError(
        f"the chat template ends {what} with no token, so the model could not learn to stop. Give "
        "data.chat_template a copy that prints eos_token there."
    )
