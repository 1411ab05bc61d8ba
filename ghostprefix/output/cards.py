"""Write a folder's model card, and say in any card that the model needs the ghost."""

import re
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from .text import printable

NOTE = """\
> **This model needs ghostprefix's zero token.** Open it with `ghostprefix.load(path)`, or `import ghostprefix`
> before any transformers or PEFT loader.
"""


def write_card(folder: Path, title: str, sections: dict[str, str], **metadata: str | None) -> None:
    """Write a folder's README.md. `sections` maps headings to Markdown, and `metadata` is the hub's."""
    header = ModelCardData(tags=["ghostprefix"], **metadata).to_yaml()  # type: ignore[arg-type]
    body = "".join(f"\n## {heading}\n\n{text.strip(chr(10))}\n" for heading, text in sections.items())
    (folder / "README.md").write_text(f"---\n{header}\n---\n# {title}\n{body}", encoding="utf-8")


def verbatim(text: str) -> str:
    """Indent text as code, so that the names of files and columns do not become Markdown."""
    return re.sub("^", "    ", printable(text, keep="\n"), flags=re.MULTILINE)


def set_note(folder: Path, *, needs_ghost: bool) -> None:
    path = folder / "README.md"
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
