"""A report as one HTML page with no scripts and no links to elsewhere. Jinja escapes all that it inserts."""

from __future__ import annotations

from importlib import resources as package_data
from typing import Any

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from tgrad.tools.display import size_text
from tgrad.tools.explain.picture import LINE, picture


def _highlighted(source: str, language: str) -> Markup:
    return Markup(pygments.highlight(source, get_lexer_by_name(language), HtmlFormatter(nowrap=True)))


def page(report: Any, *, whole: bool, resources: bool) -> str:
    """The page for a Report. Unless `whole`, a fragment for a notebook."""
    source = package_data.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    passes = [
        (title, steps, picture(stage, steps), graph)
        for stage, (title, steps), graph in zip(report.stages, report.passes.items(), report.graphs, strict=True)
    ]
    template: jinja2.Template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(
        report=report,
        passes=passes,
        whole=whole,
        resources=resources,
        line_height=LINE,
        colours=Markup("\n".join(HtmlFormatter().get_token_style_defs(".tgrad pre"))),
        highlighted=_highlighted,
        size_text=size_text,
    )
