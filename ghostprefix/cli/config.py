"""`--config FILE` and `--set KEY=VALUE`. A word in the file means what it would on the command line, which wins."""

import json
import os
from typing import IO, Any

import click
import yaml
from click.core import ParameterSource

from ..errors import did_you_mean
from ..options import SET_BY, Json, Training

MAX_BYTES, MAX_DEPTH, MAX_ALIASES = 32_768, 10, 10
_SET = "set"


class _AsSpelled(yaml.SafeLoader):
    """Reads every value but null as text, so that `1.10` and `no` stay what they are."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        is_word = isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null")
        return node.value if is_word else super().construct_object(node, deep)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value).replace("_", "-") for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if keys.index(keys[index]) < index:
                raise ValueError(f"{key.value!r} stands twice, the second time in line {key.start_mark.line + 1}.")
        return super().construct_mapping(node, deep)


def _read(context: click.Context, parameter: click.Parameter, file: IO[bytes] | None) -> None:
    """Make a file's options the command's defaults, and keep its settings for `with_overrides`."""
    try:
        text = _text_within_limits(file.read(MAX_BYTES + 1)) if file else ""
        words = _mapping(yaml.load(text, _AsSpelled), "it must map the names of options to their values.")
        settings = _mapping(words.pop(_SET, None), "'set' must map settings to their values.")
        values = yaml.safe_load(text)[_SET] if settings else {}
        context.meta[_SET] = {key.replace("-", "_"): _setting(key, word, values[key]) for key, word in settings.items()}
        context.default_map = _defaults(words, [each for each in context.command.params if each is not parameter])
    except RecursionError:
        raise click.BadParameter("an alias in it refers to itself.") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise click.BadParameter(" ".join(str(error).split())) from error


def _text_within_limits(content: bytes) -> str:
    """Decode a file, unless it is so large, deep or full of aliases that to read it could take minutes."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes.")
    text, depth, aliases = content.decode(json.detect_encoding(content)), 0, 0
    if text.lstrip().startswith("{"):  # JSON is YAML, but for the tabs that it may be indented with
        text = text.expandtabs()
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            raise ValueError(f"it is over the limit of {MAX_DEPTH} levels of nesting, or of {MAX_ALIASES} aliases.")
    return text


def _mapping(value: Any, complaint: str) -> Json:
    if not isinstance(value, dict | None):
        raise ValueError(complaint)
    return {str(key): item for key, item in (value or {}).items()}


def _defaults(words: Json, parameters: list[Any]) -> Json:
    flags = {flag: each for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    known = {flag.lstrip("-").replace("_", "-"): flag for flag in flags}
    defaults: Json = {}
    for spelled, value in words.items():
        key = spelled.replace("_", "-")
        if key not in known:
            raise ValueError(f"{key!r} is not an option of this command.{did_you_mean(key, known)}")
        option = flags[known[key]]
        if option.name in defaults:
            raise ValueError(f"{key!r} sets an option that another key has set.")
        if value is None:
            continue
        if option.multiple:
            defaults[option.name] = [_word(key, item) for item in (value if isinstance(value, list) else [value])]
        elif isinstance(value, list) and option.name != "n":
            raise ValueError(f"{key!r} takes one value.")
        else:
            word = _word(key, value)
            defaults[option.name] = not click.BOOL(word, option) if known[key] in option.secondary_opts else word
    return defaults


def _word(key: str, value: Any) -> str:
    if isinstance(value, list):
        return ",".join(_word(key, item) for item in value)
    if not isinstance(value, str):
        raise ValueError(f"{key!r} takes one value.")
    return os.path.expanduser(value)  # as a shell does


def _setting(key: str, word: Any, value: Any) -> Any:
    """Return a value under `set`, given how it is spelled and what YAML makes of it."""
    if isinstance(value, bool):
        return "no" if "strategy" in key else value  # a bare `no`, as none of the strategies is a boolean
    return (
        _parsed(_word(key, word))
        if isinstance(word, str)
        else json.loads(json.dumps(value, default=str, check_circular=False))
    )


def _parsed(word: str) -> Any:
    try:
        return json.loads(word.lower() if word in ("True", "False") else word)
    except ValueError:
        return word


def with_overrides(context: click.Context, given: Json) -> Json:
    """Join `--set` with the config file's settings. Whichever way each says a thing, the command line wins."""
    typed, filed = {}, context.meta[_SET]
    for key, equals, word in (pair.partition("=") for pair in given["overrides"]):
        if not equals:
            raise click.BadParameter(f"{key!r} is not KEY=VALUE.", param_hint="--set")
        typed[key.replace("-", "_")] = _parsed(word)
    for name, fields in SET_BY.items():
        is_typed = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if is_typed or typed.keys() & fields:
            filed = {key: value for key, value in filed.items() if key not in fields}
        if not is_typed and typed.keys() & fields:
            given[name] = getattr(Training, name)
    return given | {"overrides": filed | typed}


FLAGS: list[click.Parameter] = [
    click.Option(
        ["--set", "overrides"],
        metavar="KEY=VALUE",
        multiple=True,
        help="Set any other field of TrainingArguments, or of LoraConfig as lora.r=8. You may repeat this.",
    ),
    click.Option(
        ["--config"],
        type=click.File("rb"),
        is_eager=True,
        expose_value=False,
        callback=_read,
        help="Take options from this YAML or JSON file.",
    ),
]
