"""Say in a model card that the model needs the ghost."""

from pathlib import Path

from huggingface_hub import ModelCard

NOTE = """\
> **This model needs ghostprefix's zero token.** Open it with `ghostprefix.load(path)`, or `import ghostprefix`
> before any transformers or PEFT loader.
"""


def set_note(path: Path, *, needs_ghost: bool) -> None:
    content = path.read_bytes().decode("utf-8", "surrogateescape") if path.is_file() else ""
    if needs_ghost == (NOTE in content):
        return
    if needs_ghost:
        start = len(content) - len(ModelCard(content, ignore_metadata_errors=True).text) if content else 0
        content = f"{content[:start]}{NOTE}\n{content[start:]}"
    else:
        content = content.replace(f"{NOTE}\n", "")
    if content:
        path.write_bytes(content.encode("utf-8", "surrogateescape"))
    else:
        path.unlink()
