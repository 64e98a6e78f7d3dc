"""Finds which control tokens in a prompt came from the chat template, and not from its input.

The template runs twice. The first run gives the text, as Transformers would. In the second, the
control tokens in the template's own strings are replaced by marks, which show where they went.
The messages are never altered, so it does not matter how the template cuts or joins them.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any

from jinja2 import nodes, pass_eval_context
from jinja2.filters import do_replace
from jinja2.runtime import Context

from lumora.errors import LumoraError
from lumora.models.text.chat_template import ChatTemplate, TemplateSandbox
from lumora.models.text.control_tokens import ROLES, ControlTokens, RenderedPrompt, TextSpan
from lumora.models.text.marks import find_marks, marked, unmarked
from lumora.models.text.tokenizer_files import TemplateSource

_FORMAT_FIELD = re.compile(r"(%[sd]|\{\w*\})")


class AttributedTemplate:
    """A chat template whose output knows which control tokens are the template's."""

    def __init__(
        self, source: TemplateSource, control: ControlTokens, special: Mapping[str, str]
    ) -> None:
        self._source, self._control, self._special = source, control, special
        self._plain = ChatTemplate(*source, TemplateSandbox())
        self._strings = _TemplateStrings(control)
        self._marking = ChatTemplate(*source, _MarkingSandbox(self._strings))
        self._marked_special = {
            name: marked(text) if text in control.ids else text for name, text in special.items()
        }

    def render(self, variables: dict[str, Any]) -> RenderedPrompt:
        given = {"strftime_now": datetime.now().strftime, **variables}  # One time for both runs.
        text = unmarked(self._plain.render(given | dict(self._special)))
        marked_run, spans = "", list[TextSpan]()
        with suppress(LumoraError):  # Only the marks can have caused it. See below.
            marked_run, spans = find_marks(self._marking.render(given | self._marked_special))
        written = list(self._whole_tokens(marked_run, spans, variables["messages"]))
        if marked_run == text:
            return RenderedPrompt(text, written)

        # The template slices its own tokens, so the marks have changed its output. All tokens can
        # still be trusted if they are the same as the marked ones, or if the input spells none.
        pattern = self._control.pattern
        tokens_agree = pattern.findall(text) == [marked_run[a:b] for a, b in written]
        input_text = "".join(map(str.strip, _all_strings(variables)))
        if tokens_agree or not pattern.search(input_text):
            return RenderedPrompt(text, [(0, len(text))])
        raise LumoraError(
            f"the messages spell a control token, and the chat template in {self._source.path} "
            "edits its own in a way that hides which is which: remove it from the messages"
        )

    def _whole_tokens(self, text: str, spans: list[TextSpan], messages: Any) -> Iterator[TextSpan]:
        """A mark holds a token, or the start of one that the template goes on to assemble."""
        roles = {str(x.get("role")) for x in messages if isinstance(x, Mapping)}
        can_assemble = cache(partial(self._strings.can_assemble, roles=roles))
        for start, end in spans:
            if text[start:end] in self._control.ids:
                yield start, end
                continue
            found = self._control.pattern.match(text, start)
            if found and can_assemble(found[0], end - start):
                yield found.span()


class _TemplateStrings:
    """Marks the string constants of a template, and remembers what they can spell."""

    def __init__(self, control: ControlTokens) -> None:
        self._control = control
        tags = (token for token in control.ids if not token[0].isalnum())
        self._token_prefixes = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self._longest = max(map(len, control.ids), default=0)
        self._pieces, self._whole_tokens = set[str](), set[str]()

    def mark(self, literal: str, *, is_written: bool = True) -> str:
        """Marks the control tokens in a string and, if it may be written, the starts of tokens."""
        pieces = self._control.pattern.split(literal)  # Those at odd positions are the tokens.
        self._whole_tokens.update(pieces[1::2])
        pieces[1::2] = map(marked, pieces[1::2])
        if is_written:
            pieces[::2] = map(self._mark_token_prefixes, pieces[::2])
        return "".join(pieces)

    def can_assemble(self, token: str, start: int, roles: set[str]) -> bool:
        """Whether strings of the template, roles and numbers spell `token` from `start` on.

        `'<|' + role + '|>'` makes a control token. `'<' + key + '>'` with a tool's key does not.
        """
        words = {*ROLES, *self._pieces, *"0123456789"}
        # An unusual role may have a token of its own, but "end" does not make <|end|>.
        if token not in self._whole_tokens and token not in self._control.named:
            words |= {role.lower() for role in roles if role.isalpha()}
        token, reached = token.lower(), {start}  # The positions up to which words can spell it.
        for place in range(start, len(token)):
            if place in reached:
                if any(piece.startswith(token[place:]) for piece in self._pieces):
                    return True
                reached |= {place + len(x) for x in words if token.startswith(x, place)}
        return len(token) in reached

    def _mark_token_prefixes(self, text: str) -> str:
        """Marks the start of a token at the end of the text, or before a field such as %s."""
        pieces = _FORMAT_FIELD.split(text)
        for index in range(0, len(pieces), 2):
            piece = pieces[index]
            self._pieces.add(piece.lower())
            for start in range(max(len(piece) - self._longest, 0), len(piece)):
                if piece[start:] in self._token_prefixes:
                    pieces[index] = piece[:start] + marked(piece[start:])
                    break
        return "".join(pieces)


class _MarkingSandbox(TemplateSandbox):
    """Marks a template's strings, but lets it go on comparing and searching with them.

    Qwen3's looks for </think> in earlier answers, for example, to leave their reasoning out.
    """

    def __init__(self, strings: _TemplateStrings) -> None:
        super().__init__()
        self._strings = strings
        self.filters |= {"_unmarked": _without_marks, "replace": _replace}
        self.filters["length"] = lambda value: len(unmarked(value) if type(value) is str else value)

    def parse_counted(self, text: str) -> nodes.Template:
        tree = super().parse_counted(text)
        for data in tree.find_all(nodes.TemplateData):
            data.data = self._strings.mark(data.data)
        unwritten = set(map(id, _never_written(tree)))
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                is_written = id(constant) not in unwritten
                constant.value = self._strings.mark(constant.value, is_written=is_written)
        for comparison in list(tree.find_all(nodes.Compare)):
            for side in (comparison, *comparison.ops):
                side.expr = nodes.Filter(side.expr, "_unmarked", [], [], None, None)  # type: ignore[attr-defined]
        return tree.set_lineno(1).set_environment(self)  # type: ignore[return-value]

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and args and function.__name__ != "join":
            args = _search_text(text, args[0]), *args[1:]
        return super().call(context, function, *args, **kwargs)


def _never_written(tree: nodes.Template) -> Iterator[nodes.Node]:
    """The constants in comparisons, and those that name a key."""
    for comparison in tree.find_all(nodes.Compare):
        yield from comparison.find_all(nodes.Const)
    for subscript in tree.find_all(nodes.Getitem):
        yield subscript.arg
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr == "get":
            yield from call.args[:1]
    for selection in tree.find_all(nodes.Filter):
        if selection.name in ("selectattr", "rejectattr"):
            yield from selection.args


def _without_marks(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(unmarked(x) if isinstance(x, str) else x for x in value)
    return unmarked(value) if isinstance(value, str) else value


def _search_text(text: str, value: Any) -> Any:
    """What to search `text` for: the template's own output holds marks, and a message does not."""
    return value if isinstance(value, str) and value in text else _without_marks(value)


@pass_eval_context
def _replace(context: nodes.EvalContext, text: Any, old: Any, *args: Any, **kwargs: Any) -> str:
    return do_replace(context, text, _search_text(str(text), old), *args, **kwargs)


def _all_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _all_strings(list(value.items()))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _all_strings(inner)
