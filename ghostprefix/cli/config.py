"""`--config FILE`: options by their names on the command line. Their words mean what they would there."""

import difflib
import json
import os
from typing import IO, Any

import click

SET = "set"


def read_config(context: click.Context, parameter: click.Parameter, file: IO[bytes] | None) -> None:
    if file is None:
        return
    import yaml

    try:
        text = (content := file.read()).decode(json.detect_encoding(content))
        # JSON is YAML, but for the tabs that it may be indented with.
        root = yaml.compose(text.expandtabs() if text.lstrip().startswith("{") else text, yaml.SafeLoader)
        entries = _entries(root, "it must map the names of options to their values.")
        context.meta[SET] = _settings(entries.pop(SET, None))
    except (yaml.YAMLError, UnicodeError) as error:
        raise click.BadParameter(" ".join(str(error).split())) from error
    known = {
        flag.lstrip("-").replace("_", "-"): (option, flag)
        for option in context.command.params
        for flag in (*option.opts, *option.secondary_opts)
        if option is not parameter
    }
    context.default_map = {}
    for key, node in entries.items():
        if key not in known:
            close = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(key, known, 1))
            raise click.BadParameter(f"{key!r} is not an option of this command.{close}")
        option, flag = known[key]
        if option.name in context.default_map:
            raise click.BadParameter(f"{key!r} sets an option that another key has set.")
        if not _is(node, "null"):
            context.default_map[str(option.name)] = _value(key, node, option, flag)


def _value(key: str, node: Any, option: Any, flag: str) -> Any:
    """Return text, so that it is checked as it would be on the command line."""
    if option.multiple:
        return [_word(key, item) for item in (node.value if _is(node, "seq") else [node])]
    if _is(node, "seq") and option.name != "n":
        raise click.BadParameter(f"{key!r} takes one value.")
    word = _word(key, node)
    return not click.BOOL(word, option) if flag in option.secondary_opts else word


def _word(key: str, node: Any) -> str:
    if _is(node, "seq"):
        return ",".join(_word(key, item) for item in node.value)
    if not isinstance(node.value, str):
        raise click.BadParameter(f"{key!r} takes one value.")
    return os.path.expanduser(node.value)  # as a shell does


def _settings(node: Any) -> list[str]:
    """Return the pairs that `--set` would be given."""
    import yaml

    pairs = []
    for key, value in _entries(node, "'set' must map settings to their values.").items():
        # YAML reads a bare `no` as false, and none of the strategies that take it is a boolean.
        if isinstance(value.value, str) and not _is(value, "null") and (not _is(value, "bool") or "strategy" in key):
            pairs.append(f"{key}={'no' if _is(value, 'bool') else _word(key, value)}")
        else:
            pairs.append(f"{key}={json.dumps(yaml.SafeLoader('').construct_document(value), default=str)}")
    return pairs


def _entries(node: Any, complaint: str) -> dict[str, Any]:
    if node is None or _is(node, "null"):
        return {}
    if not _is(node, "map"):
        raise click.BadParameter(complaint)
    entries: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    for name, value in node.value:
        if _is(name, "merge"):  # `<<: *defaults`
            for each in value.value if _is(value, "seq") else [value]:
                inherited = _entries(each, complaint) | inherited
        elif entries.setdefault(_word("a key", name).replace("_", "-"), value) is not value:
            raise click.BadParameter(
                f"{name.value!r} stands twice, the second time in line {name.start_mark.line + 1}."
            )
    return inherited | entries


def _is(node: Any, kind: str) -> bool:
    return node.tag.endswith(f":{kind}")
