"""The user's own modules, carried to machines that lack them."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

from flowlane.graph.plan import Plan


def own_modules(plan: Plan) -> dict[str, bytes]:
    """Return the source of each node that is not installed, and the modules beside it."""
    found: dict[str, bytes] = {}
    folders: set[Path] = set()
    for step in plan.stages:
        target = getattr(step.info.target, "func", step.info.target)
        name = getattr(target, "__module__", "").partition(".")[0]
        if not name.startswith("flowlane") and (places := _places(name)):
            found |= _sources(name, places)
            folders |= {place.parent for place in places}
    for folder in sorted(folders):
        # All plain modules there, since a node may import one only when it runs.
        names = {file.stem for file in folder.glob("*.py")}
        names |= {inner.name for inner in folder.iterdir() if inner.name in sys.modules}
        for name in names - {"__main__"}:
            if not name.startswith("flowlane"):
                found = _sources(name, [folder / f"{name}.py", folder / name]) | found
    return found


def _places(name: str) -> list[Path]:
    module = sys.modules.get(name)
    named = getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)])
    installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    paths = (Path(path).absolute() for path in named)
    return [
        path for path in paths if path.exists() and not any(map(path.is_relative_to, installed))
    ]


def _sources(name: str, places: list[Path]) -> dict[str, bytes]:
    def files() -> Iterator[tuple[str, Path]]:
        for place in places:
            if place.is_dir():
                yield from ((f"{name}/{f.relative_to(place)}", f) for f in place.rglob("*.py"))
            elif place.is_file() and name != "__main__":  # whose functions travel by value
                yield f"{name}.py", place

    return {path: file.read_bytes() for path, file in files()}


def install(modules: Mapping[str, bytes], folder: Path) -> None:
    """Write the modules out, and put them last on the path, where they shadow nothing."""
    for path, source in modules.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(source)
    sys.path.append(str(folder))
    importlib.invalidate_caches()
