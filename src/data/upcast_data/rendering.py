"""The text of one dialogue, and the characters of it that are learned."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from . import Json, RecordError, Span, outside, to_ignore
from .adapt import as_message, split_reasoning, without_tags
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
        self._last = self._answers[-1] if self._answers else -1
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
        if self._learns_all:
            if self._last + 1 == len(self._turns):
                self._count_end_tokens(
                    [(0, len(self._text.removesuffix(self._template.trailer)))], end_tokens
                )
            return self._text, outside(
                self._spans(unlearned) + self._other_turns(False) + skipped, len(self._text)
            )
        spans = self._spans(self._answers)
        self._count_end_tokens(spans, end_tokens)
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
            if (
                reasoning or not is_inserted
            ):  # the template opens this turn in another way than a plain answer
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
        at = self._text.find(words, *span)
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
        if starts is None:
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

    def _count_end_tokens(self, spans: list[Span], end_tokens: Counter[str]) -> None:
        template = self._template
        by_turn = len(spans) == len(self._answers)
        for number, (start, end) in zip(
            reversed(self._answers), reversed(spans if by_turn else spans[-1:]), strict=False
        ):
            turn = self._turns[number]
            token = self._dialogue.final_token(self._text, end)
            if token is None or (turn.content or "").rstrip().endswith(token):  # the answer's own, then
                token = template.end_token if (template.end_token or "") in self._text[start:end] else None
            if token and (number == self._last or token not in template.inner_tokens):
                end_tokens[token] += 1
            elif not token and number == self._last:
                raise RecordError(
                    "the chat template ends its last answer with no token, so the model could not learn to "
                    "stop. Give data.chat_template a copy that prints eos_token there."
                )
            self._notes["empty answers"] += not (turn.content or "").strip() and not turn.calls
            if by_turn and number != self._last and self._reasoning(number) not in self._text[start:end]:
                self._notes["earlier answers without their reasoning, which the chat template drops"] += 1
