"""docs/reference.md is made from the docstrings and the commands' help. GHOSTPREFIX_UPDATE_DOCS=1 rewrites it."""

import inspect
import os
import re
import textwrap
from pathlib import Path

import click
import pytest

import ghostprefix
from ghostprefix.cli.terminal import main

pytest.importorskip("accelerate")
PAGE = Path(__file__).parents[1] / "docs/reference.md"
METHODS = {"Monitor": ["read"], "QuietAttention": ["forward", "like"]}
PUBLIC = {name: getattr(ghostprefix, name) for name in sorted(ghostprefix.__all__, key=str.lower)}


def parameters(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    return [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]


def sections(thing):
    """Return the docstring's text by heading. What comes before the first has the heading ""."""
    first, *rest = re.split(r"\n\n(Args|Returns|Yields|Raises|Example):\n", inspect.getdoc(thing))
    return {"": first} | {heading: textwrap.dedent(text) for heading, text in zip(rest[::2], rest[1::2], strict=True)}


def entries(text):
    return [" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n(?=\S)", text) if entry]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_has_every_parameter_what_it_returns_and_an_example(name):
    thing, found = PUBLIC[name], sections(PUBLIC[name])
    assert [each.lstrip("*") for each, _ in entries(found.get("Args", ""))] == [x.name for x in parameters(thing)]
    assert inspect.isclass(thing) or ("Raises" in found and ("Returns" in found or "Yields" in found))
    compile(re.sub(r"(?m)^(>>>|\.\.\.) ", "", found["Example"]), name, "exec")


def described(name, thing):
    found = sections(thing)
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters(thing)])
    call = textwrap.fill(f"{name}{signature}", 116, subsequent_indent="    ")
    parts = [f"### `{name}`", f"```\n{call}\n```", found[""]]
    if "Args" in found:
        rows = (f"| `{each}` | {meaning} |" for each, meaning in entries(found["Args"]))
        parts.append("\n".join(["| parameter | meaning |", "|---|---|", *rows]))
    parts += [f"**{heading}:** {found[heading]}" for heading in ("Returns", "Yields") if heading in found]
    parts += [f"**Raises** `{error}`: {cause}" for error, cause in entries(found.get("Raises", ""))]
    parts += [f"```pycon\n{found['Example']}\n```"] if "Example" in found else []
    methods = (described(f"{name}.{each}", getattr(thing, each)) for each in METHODS.get(name, ()))
    return "\n\n".join([*parts, *methods])


def command_help(name, command):
    context = click.Context(command, info_name=name, show_default=True)
    records = filter(None, (each.get_help_record(context) for each in command.params if isinstance(each, click.Option)))
    rows = (f"| `{flags.replace('|', ' or ')}` | {' '.join(meaning.split())} |" for flags, meaning in records)
    table = "\n".join(["| option | meaning |", "|---|---|", *rows])
    usage = " ".join(["ghostprefix", name, *command.collect_usage_pieces(context)])
    return "\n\n".join([f"### `ghostprefix {name}`", f"```\n{usage}\n```", inspect.cleandoc(command.help), table])


def test_the_page_is_current():
    parts = [
        "# Functions and commands",
        "This page is generated from the docstrings and `--help`. Each command is also a function of the same name.",
        "Commands exit with 0 for success, 1 for a failed check or run, and 2 for bad input or an unsupported model.",
        "## Functions and classes",
        " · ".join(f"[`{name}`](#{name.lower()})" for name in PUBLIC),
        *(described(name, thing) for name, thing in PUBLIC.items()),
        "## Commands",
        " · ".join(f"[`{name}`](#ghostprefix-{name})" for name in sorted(main.commands)),
        *(command_help(name, command) for name, command in sorted(main.commands.items())),
    ]
    page = "\n\n".join(parts) + "\n"
    if os.environ.get("GHOSTPREFIX_UPDATE_DOCS"):
        PAGE.write_text(page, encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == page
