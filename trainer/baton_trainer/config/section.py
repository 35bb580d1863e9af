"""What the config's sections have in common."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from baton.errors import describe_invalid
from baton.runtime.user_code import is_reference

Fraction = Annotated[float, Field(ge=0, le=1)]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
# Marks a field that takes `auto`, which is the same as leaving it out. Where nothing chooses it, it has its default.
AUTO_IF_UNSET: dict[str, Any] = {"auto_if_unset": True}


def without_auto(settings: Any, key: str) -> Any:
    """Returns a section's settings without `key`, if that is `auto`."""
    if not isinstance(settings, dict) or settings.get(key) != "auto":
        return settings
    return {name: value for name, value in settings.items() if name != key}


def check_storage_url(url: str) -> str:
    if re.search(r"://[^/@]*:[^/]*@", url):
        raise ValueError("it holds a password, which would be stored with the run; use fsspec's FSSPEC_* variables")
    if re.search(r"://[^/]*/.*[*?\[]|^[^:]*[*?\[]", url):
        raise ValueError("fsspec would read its *, ? or [ as a pattern; choose a name without them")
    return url


StorageUrl = Annotated[str, AfterValidator(check_storage_url)]


class Section(BaseModel):
    """A group of settings, in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    def set_default(self, key: str, value: Any) -> None:
        """Gives a key that the user did not set another value. The key still counts as not set."""
        if key not in self.model_fields_set:
            object.__setattr__(self, key, value)


class Arguments(Section):
    """The base class that validates the `arguments` setting of a built-in component, such as an environment."""

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            raise ValueError(describe_invalid(error.errors())) from None


def builtin_or_file(*builtins: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in builtins and not is_reference(name):
            raise ValueError(f"{name!r} is not file.py:function, module:function or one of {', '.join(builtins)}")
        return name

    return AfterValidator(check)


def flattened(settings: dict[str, Any], whole: tuple[str, ...] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields dotted keys and their values. The sections named in `whole` are not flattened."""
    for key, value in settings.items():
        if isinstance(value, dict) and value and f"{prefix}{key}" not in whole:
            yield from flattened(value, whole, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
