"""A callable's options, read from its signature and checked against its annotations."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flowlane.config.conversion import convert
from flowlane.config.text import ConfigError, line_of, plain, refuse_unknown

ANY_NAME = "**"  # stands for `**kwargs` among the options


class Supplied:
    """The base of Context. A parameter of such a type is no option: the engine supplies it."""

    __slots__ = ()


def is_supplied(annotation: Any) -> bool:
    """Tell whether this is a supplied type, or a list of one."""
    if typing.get_origin(annotation) is list:
        annotation = next(iter(typing.get_args(annotation)), None)
    return type(annotation) is type and issubclass(annotation, Supplied)


@dataclass(frozen=True)
class Option:
    """One option of a node or provider. `default` means nothing if it is `required`."""

    annotation: Any
    default: Any
    required: bool


def signature_of(target: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with its annotations evaluated. One that cannot be becomes Any."""
    signature = inspect.signature(target)
    owner: Any = target
    while isinstance(owner, functools.partial):
        owner = owner.func
    module = sys.modules.get(getattr(owner, "__module__", ""))
    namespace = getattr(inspect.unwrap(owner), "__globals__", vars(module) if module else {})
    parameters = [
        parameter.replace(annotation=_evaluate(parameter.annotation, namespace))
        for parameter in signature.parameters.values()
    ]
    returned = _evaluate(signature.return_annotation, namespace)
    return signature.replace(parameters=parameters, return_annotation=returned)


def _evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    holder = type("Holder", (), {"__annotations__": {"it": annotation}})
    package = sys.modules["flowlane"]  # for names that a module imports only under TYPE_CHECKING
    names = {"flowlane": package, **{name: getattr(package, name) for name in package.__all__}}
    try:
        return typing.get_type_hints(holder, {**names, **namespace}, include_extras=True)["it"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any


def options_of(target: Callable[..., Any]) -> dict[str, Option]:
    """Return a class's `__init__` parameters, or a function's keyword-only ones, less Context."""
    kinds: set[Any] = {inspect.Parameter.KEYWORD_ONLY}
    if inspect.isclass(target):
        kinds.add(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    options = {}
    for name, found in signature_of(target).parameters.items():
        if found.kind is found.VAR_KEYWORD:
            options[ANY_NAME] = Option(Any, None, False)
        elif found.kind in kinds and not is_supplied(found.annotation):
            options[name] = Option(found.annotation, found.default, found.default is found.empty)
    return options


def check_options(options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given values as their annotated types, or raise ConfigError."""
    if ANY_NAME not in options:
        refuse_unknown("option", given, options)
    for name, option in options.items():
        if option.required and name not in given:
            raise ConfigError(f"the option '{name}' is required")
    checked = {}
    for name, value in given.items():
        try:
            known = name in options
            checked[name] = convert(value, options[name].annotation) if known else plain(value)
        except ConfigError as error:
            line = error.line or line_of(given, name)
            raise ConfigError(f"option '{name}': {error}", line) from None
    return checked
