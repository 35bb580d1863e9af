"""What runs on one replica of a model."""

import inspect
import pickle
import pkgutil
from collections.abc import Callable
from typing import Any

from baton.errors import one_line
from baton.user_code import load_function
from baton_trainer.config import HelperModelConfig

_BUILT_IN = {"classifier": "Classifier", "judge": "Judge", "reference": "Reference"}


def find_model(name: str, config: HelperModelConfig) -> Callable[..., Any]:
    """Its class, checked against its arguments. This loads no weights."""
    built_in = _BUILT_IN.get(config.function)
    found = pkgutil.resolve_name(f"{__package__}.built_in:{built_in}") if built_in else load_function(config.function)
    try:
        inspect.signature(found).bind(**config.arguments)
    except TypeError as error:
        raise ValueError(f"models.{name}.arguments: {error}") from None
    return found


class ModelWorker:
    def __init__(self, name: str, config: HelperModelConfig) -> None:
        self._model = find_model(name, config)(**config.arguments)

    def run(self, items: list[bytes]) -> list[tuple[bytes | None, str | None]]:
        """Each item's result, or its error. A batch that fails is run again singly, so a bad item costs only itself."""
        try:
            results = self._model([pickle.loads(item) for item in items])
            results = results.tolist() if hasattr(results, "tolist") else list(results)
            if len(results) != len(items):
                raise ValueError(f"it returned {len(results)} results for {len(items)} items")
            return [(pickle.dumps(result), None) for result in results]
        except Exception as error:
            failure = one_line(error)
        return [self.run([item])[0] for item in items] if len(items) > 1 else [(None, failure)]
