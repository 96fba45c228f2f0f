"""Why did the language model say that? Its parts, its input and its training data, each checked."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from mechx.version import __version__ as __version__

if TYPE_CHECKING:
    from mechx.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Load the library on first use, so that `import mechx` and `mechx --help` are instant."""
    if name[:1].isalpha() and find_spec(f"mechx.{name}"):  # a module, as in `from mechx import files`
        return import_module(f"mechx.{name}")
    if name == "__all__" or not name.startswith("_"):
        api = import_module("mechx.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module 'mechx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return import_module("mechx.api").__all__
