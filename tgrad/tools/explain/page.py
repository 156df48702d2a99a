"""A report as one HTML page with no scripts and no links to elsewhere. Jinja escapes all that it inserts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import resources as package_data
from typing import NamedTuple

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from tgrad.tools.display import size_text
from tgrad.tools.explain.picture import LINE, Picture
from tgrad.tools.explain.saved import SavedValue
from tgrad.tools.explain.steps import ReportStep
from tgrad.tools.explain.symbols import ReportSymbol


def _highlighted(source: str, language: str) -> Markup:
    return Markup(pygments.highlight(source, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))


class Section(NamedTuple):
    """One forward or backward pass."""

    title: str
    steps: Sequence[ReportStep]
    picture: Picture
    graph: str


class Page(NamedTuple):
    name: str
    headline: str
    sections: Sequence[Section]
    saved: Sequence[SavedValue]
    saved_bytes: int
    recomputed: Sequence[str]
    notes: Sequence[str]
    symbols: Sequence[ReportSymbol]
    conditions: Mapping[str, Sequence[str]]

    def html(self, *, whole: bool, resources: bool) -> str:
        """Unless `whole`, a fragment for a notebook."""
        source = package_data.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        return template.render(
            page=self,
            whole=whole,
            resources=resources,
            line_height=LINE,
            colours=Markup("\n".join(HtmlFormatter().get_token_style_defs(".tgrad pre"))),
            highlighted=_highlighted,
            size_text=size_text,
        )
