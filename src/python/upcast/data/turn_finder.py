"""Finds the assistant's turns in a rendered dialogue.

Turns are found by position, from further renderings, and never by searching for their words, which a user's
turn may quote.
"""

from __future__ import annotations

import re
from itertools import accumulate

from . import Json, RecordError, Span
from .template import CLOSE_MARK, OPEN_MARK, Refusal, Template

_ANCHOR = re.compile(r"zqanchor(\d+)zq")  # in letters, which no filter escapes
# Each turn takes renderings of all that precedes it. Past this many messages, those are of an excerpt.
_SHORT = 12
_PIECE = re.compile(r"<[^<>\s]{1,40}>|\w+|.", re.DOTALL)
_SPACE = re.compile(r"\s*")
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}


class Dialogue:
    """`messages` as the template renders them, with the generation prompt if `prompt`."""

    def __init__(
        self, template: Template, messages: list[Json], tools: list[Json], prompt: bool = False
    ) -> None:
        self._template = template
        self._markup = template.tokenizer.markup
        self._tools = tools
        self._prompt = prompt
        self._starts: dict[int, Dialogue] = {}
        self.messages = messages
        self.text = template.render(messages, tools, prompt)

    def prompt_for(self, turn: int) -> Dialogue:
        """What the model is shown when it generates that turn."""
        if turn not in self._starts:
            self._starts[turn] = self._other(self.messages[:turn], prompt=True)
        return self._starts[turn]

    def ending_with(self, turn: int) -> Dialogue:
        is_whole = turn + 1 == len(self.messages) and not self._prompt
        return self if is_whole else self._other(self.messages[: turn + 1])

    def spans(self, turns: list[int]) -> list[Span]:
        """The characters of those assistant's turns, each with its end token. A template's own marks may give
        several to a turn."""
        if not turns:
            return []
        if self._template.has_marks and (marked := self._marked_spans(turns)) is not None:
            return marked
        anchors = {}
        if len(self.messages) > _SHORT:
            # An anchor in an empty turn could change what the template prints.
            anchors = self.positions({n - 1: length for n in turns if n and (length := self._length(n - 1))})
        spans: list[Span] = []
        question = 0
        for turn in turns:
            span = None
            if turn - 1 in anchors:
                earlier = range(turn - 1, question, -1)
                question = next((n for n in earlier if self.messages[n]["role"] == "user"), question)
                span = self._span_from_excerpt(turn, question, anchors[turn - 1])
            span = span or self.span(turn)
            if span is None or (spans and span[0] < spans[-1][1]):
                raise RecordError(
                    "cannot tell where the chat template puts the assistant's turns. Give data.chat_template "
                    "a copy with {% generation %} and {% endgeneration %} around them."
                )
            spans.append(span)
        return spans

    def span(self, turn: int) -> Span | None:
        start, _ = self.start(turn)
        end = None if start is None else self._end(turn, start)
        return None if start is None or end is None else (start, end)

    def start(self, turn: int) -> tuple[int | None, str]:
        """Where generation would begin, and the end of the generation prompt that this text lacks there."""
        if turn == 0:
            return self.positions({0: 0}).get(0), ""
        prompt = self.prompt_for(turn)
        if self.text.startswith(prompt.text):
            return len(prompt.text), ""

        # The template rewrites turns once later ones follow. What it puts between the previous turn's words
        # and the answer stays much the same.
        anchor = {turn - 1: self._length(turn - 1)}
        here, there = self.positions(anchor), prompt.positions(anchor)
        if not here or not there:
            return None, ""
        at, bridge = here[turn - 1], prompt.text[there[turn - 1] :]
        # Piece by piece: the prompt's "<think>" must not claim the start of an answer's "<table>".
        done = 0
        while done < len(bridge):
            piece = self._piece(bridge, done)
            if piece != self._piece(self.text, at + done):
                break
            done += len(piece)
        return at + done, bridge[done:]

    def positions(self, offsets: dict[int, int]) -> dict[int, int]:
        """Where a character of each turn's content lands in the text. A turn is missing if the template does
        more to its content than to print it."""
        messages = list(self.messages)
        for turn, offset in offsets.items():
            if (content := messages[turn]["content"]) is not None:
                messages[turn] = {
                    **messages[turn],
                    "content": f"{content[:offset]}zqanchor{turn}zq{content[offset:]}",
                }
        try:
            pieces = _ANCHOR.split(self._template.render(messages, self._tools, self._prompt))
        except Refusal:
            return {}
        if "".join(pieces[::2]) != self.text:
            return {}
        return dict(zip(map(int, pieces[1::2]), accumulate(map(len, pieces[::2])), strict=False))

    def final_token(self, text: str, end: int | None = None) -> str | None:
        """The token that ends text[:end], white space aside."""
        end = len(text) if end is None else end
        tail = text[max(end - 256, 0) : end].rstrip()
        return next((token for token in self._markup.findall(tail)[-1:] if tail.endswith(token)), None)

    def _other(self, messages: list[Json], prompt: bool = False) -> Dialogue:
        return Dialogue(self._template, messages, self._tools, prompt)

    def _length(self, turn: int) -> int:
        return len((self.messages[turn]["content"] or "").rstrip())

    def _piece(self, text: str, at: int) -> str:
        found = self._markup.match(text, at) or _PIECE.match(text, at)
        return found[0] if found else ""

    def _next_token(self, at: int) -> re.Match[str] | None:
        """The token that follows `at`, white space aside."""
        space = _SPACE.match(self.text, at)
        return self._markup.match(self.text, space.end() if space else at)

    def _past_next_token(self, at: int) -> int:
        token = self._next_token(at)
        return token.end() if token else at

    def _marked_spans(self, turns: list[int]) -> list[Span] | None:
        """None if the blocks cannot be told apart by turn."""
        first, *pieces = self._template.render(self.messages, self._tools, self._prompt, True).split(
            OPEN_MARK
        )
        if (first + "".join(pieces)).replace(CLOSE_MARK, "") != self.text or any(
            CLOSE_MARK not in piece for piece in pieces
        ):
            raise RecordError("the chat template nests or filters its {% generation %} blocks; it must not.")

        spans = []
        start = len(first)
        for piece in pieces:
            inside, _, after = piece.partition(CLOSE_MARK)
            end = start + len(inside)
            # Some templates close the block just before the end token.
            following = self._next_token(end)
            ends_turn = following and following[0] in (
                self._template.end_token,
                self._template.earlier_end_token,
            )
            spans.append(
                (start, self._past_next_token(end) if ends_turn or not self.final_token(inside) else end)
            )
            start += len(inside) + len(after)

        answers = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        if answers == turns:
            return spans
        if len(answers) != len(spans):
            return None
        by_turn = dict(zip(answers, spans, strict=True))
        return [by_turn[turn] for turn in turns]

    def _end(self, turn: int, start: int) -> int | None:
        """After the end token: as far as the text of the dialogue cut after this turn goes."""
        text, cut = self.text, self._template.without_trailer(self.ending_with(turn).text)
        token = self.final_token(cut)
        if token is None:
            return len(cut) if text.startswith(cut) else None
        cut = cut.rstrip()
        if text.startswith(cut):
            return len(cut)
        # Some templates end a whole dialogue with one more token, or with another.
        shorter = cut.removesuffix(token)
        if text.startswith(shorter):
            following = self._next_token(len(shorter))
            is_ended = self.final_token(shorter) and not (
                following and following[0] == self._template.earlier_end_token
            )
            return len(shorter.rstrip()) if is_ended else self._past_next_token(len(shorter))

        # A rewritten turn has lost its opening (its reasoning, say), and keeps its last words. The answer
        # itself may spell a token.
        candidates = list(self._markup.finditer(text, start, start + len(cut) + len(token)))
        for found in reversed(candidates):
            if found.start() > start and shorter.endswith(text[start : found.start()]):
                return found.end()
        enders = (token, self._template.earlier_end_token)
        return next((found.end() for found in candidates if found[0] in enders), None)

    def _span_from_excerpt(self, turn: int, question: int, anchor: int) -> Span | None:
        """`anchor` is the end of the previous turn's words, and `question` the latest user's turn. The
        excerpt counts only if it renders the turn exactly as the whole does."""
        messages = self.messages
        first = turn - 1
        while first > question and messages[first]["role"] == "tool":
            first -= 1
        end = turn + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        opening = [
            message for message in messages[: min(question, 2)] if message["role"] in ("system", "developer")
        ]
        before = [*opening, *messages[question : min(question + 1, first)], *messages[first:turn]]
        later_exchange = [*([_ANSWER] if end > turn + 1 else []), _QUESTION, _ANSWER]
        for after in (later_exchange, messages[end : end + 1]):
            try:
                excerpt = self._other([*before, *messages[turn:end], *after])
                origin = excerpt.positions({len(before) - 1: self._length(turn - 1)})
                span = excerpt.span(len(before))
            except Refusal:
                continue
            if (
                origin
                and span
                and self.text.startswith(excerpt.text[origin[len(before) - 1] : span[1]], anchor)
            ):
                shift = anchor - origin[len(before) - 1]
                return span[0] + shift, span[1] + shift
        return None
