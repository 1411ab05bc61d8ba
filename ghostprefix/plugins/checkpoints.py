"""Load a saved checkpoint under `trust_remote_code`. Each imports this module by its name, so it cannot move."""

from typing import Any

import transformers


class GhostConfig:
    """The config class that a saved folder names as its remote code.

    It defers to `AutoConfig`, which is patched by then.
    """

    @classmethod
    def register_for_auto_class(cls, *args: Any) -> None:
        """Do nothing. transformers calls this so that saving copies remote code, and we write the stub ourselves."""

    @classmethod
    def from_pretrained(cls, name: str, **options: Any) -> Any:
        return transformers.AutoConfig.from_pretrained(name, **options | {"trust_remote_code": True})
