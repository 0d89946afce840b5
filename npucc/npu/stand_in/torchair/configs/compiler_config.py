"""Settings for Huawei's graph engine. They are kept, and have no effect."""

from typing import Any


class _Settings:
    """A tree that grows a branch for each name, as in `config.debug.graph_dump.type = "py"`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Settings())


class CompilerConfig(_Settings):
    mode = "max-autotune"
