"""The folders that earlier releases wrote. Files that are alike are stored once, as copies.json lists."""

import json
import shutil
from pathlib import Path

HERE = Path(__file__).parent


def restored(name, destination):
    """Copy a release's folder to `destination`, whole and with its own path filled in."""
    shutil.copytree(HERE / name, destination)
    for original, copies in json.loads((HERE / "copies.json").read_text()).items():
        for copy in (Path(copy).relative_to(name) for copy in copies if Path(copy).is_relative_to(name)):
            (destination / copy).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(HERE / original, destination / copy)
    for file in (file for file in destination.rglob("*") if file.suffix in (".json", ".md")):
        text = file.read_text(encoding="utf-8")
        if "<ROOT>" in text:
            file.write_text(text.replace("<ROOT>", destination.as_posix()), encoding="utf-8")
    return destination
