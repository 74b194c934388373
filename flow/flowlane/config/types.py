"""Comparing annotations across an edge. Only a certain mismatch is an error."""

from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin


def _members(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [inner for member in get_args(annotation) for inner in _members(member)]
    return [annotation]


def item_type(annotation: Any) -> Any:
    """Return the `T` of `list[T]`, `Iterator[T]` and the like."""
    return next(iter(get_args(annotation)), Any)


def takes_absent(annotation: Any) -> bool:
    return NoneType in _members(annotation)


def may_fit(given: Any, wanted: Any) -> bool:
    values = [member for member in _members(given) if member is not NoneType]
    return any(_member_fits(value, member) for value in values for member in _members(wanted))


def _member_fits(given: Any, wanted: Any) -> bool:
    given_class, wanted_class = get_origin(given) or given, get_origin(wanted) or wanted
    if Any in (given, wanted) or (given, wanted) == (int, float):
        return True
    try:
        if not (issubclass(given_class, wanted_class) or issubclass(wanted_class, given_class)):
            return False
    except TypeError:  # type variables, literals, protocols
        return True
    if given_class in (list, set, dict) and len(get_args(given)) == len(get_args(wanted)):
        return all(map(may_fit, get_args(given), get_args(wanted)))
    return True


def type_name(annotation: Any) -> str:
    names = []
    for member in _members(annotation):
        name = {NoneType: "None", ...: "..."}.get(member) or getattr(
            member, "__name__", str(member)
        )
        if get_origin(member) is Literal:
            name = " | ".join(map(str, get_args(member)))
        elif get_origin(member) in (list, set, dict, tuple):
            name += f"[{', '.join(map(type_name, get_args(member)))}]"
        names.append(name)
    return " | ".join(names)
