"""The interface between the registry and a built-in expert."""

from abc import abstractmethod

from svcr.extract.frozen import Expert


class BuiltinExpert(Expert):
    """An expert that the registry selects by its class attribute `name`.

    A cache or a run recreates it by passing `name`, `source` and `options()` to `create_expert`.
    """

    option_names: tuple[str, ...] = ("size",)  # the keywords of `__init__` that `create_expert` passes on

    @abstractmethod
    def __init__(self, source: str | None = None) -> None:
        """Validate the options without loading the network. `source` is None for the default model."""
