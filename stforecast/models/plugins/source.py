"""The source files of a plug-in, found without executing them."""

import ast
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path

from stforecast.settings import compute_hash

DYNAMIC_IMPORT_FUNCTIONS = ("import_module", "__import__")


@dataclass(frozen=True)
class PluginSource:
    """A module and the modules beside it that it imports, directly or not.

    Attributes:
        files: Their paths, by module name.
        hash: Of their text. It does not depend on their directory or on line endings.
    """

    files: dict[str, Path]
    hash: str


def is_installed(path: Path) -> bool:
    """Return whether `path` belongs to the standard library or to an installed distribution."""
    in_site = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_site or path.is_relative_to(sysconfig.get_path("stdlib"))


def find_root(module_name: str, directories: Iterable[str | Path]) -> Path | None:
    """Return the module's top-level package, without a suffix, in the first directory with it."""
    top, *rest = module_name.split(".")
    roots = (Path(directory, top).absolute() for directory in directories)
    return next((root for root in roots if _find_file(root.joinpath(*rest))), None)


def find_importable_root(module_name: str) -> Path | None:
    """Like `find_root`, on `sys.path` and among editable installs."""
    if root := find_root(module_name, sys.path):
        return root
    with suppress(ImportError, ValueError):
        if (spec := find_spec(module_name.partition(".")[0])) and spec.has_location:
            path = Path(str(spec.origin))
            root = path.parent if spec.submodule_search_locations else path.with_suffix("")
            return root if _find_file(root.joinpath(*module_name.split(".")[1:])) else None
    return None


def read_source(module_name: str, root: Path, whole_package: bool = False) -> PluginSource:
    """Follow the import statements of a module, including those inside functions.

    Args:
        module_name: A dotted name.
        root: From `find_root`. Other top-level modules count if they are in its directory, or in
            a subdirectory that is on `sys.path`, unless that directory holds installed packages.
        whole_package: Also include the modules under `root` that are not imported.
    """
    top = module_name.partition(".")[0]
    directories = [
        path
        for path in (root.parent, *(Path(entry).absolute() for entry in sys.path))
        if path.is_relative_to(root.parent) and not is_installed(path)
    ]
    pending, visited = [module_name], set()
    if whole_package:
        relative_paths = (path.relative_to(root).with_suffix("") for path in root.rglob("*.py"))
        pending += [".".join((top, *p.parts)).removesuffix(".__init__") for p in relative_paths]
    files, texts = {}, {}
    while pending:
        first, *rest = (name := pending.pop()).split(".")
        if name in visited or first == "stforecast":
            continue
        visited.add(name)
        pending += [name.rpartition(".")[0]] if rest else []
        name_root = root if first == top else find_root(name, directories)
        if path := name_root and _find_file(name_root.joinpath(*rest)):
            files[name], texts[name] = path, _read_text(path)
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            pending += _list_imports(texts[name], package)
    return PluginSource(files, compute_hash(*(texts[name] for name in sorted(texts))))


def _find_file(stem: Path) -> Path | None:
    candidates = stem / "__init__.py", stem.with_name(f"{stem.name}.py")
    return next((path for path in candidates if path.is_file()), None)


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return decode_source(content)
    except (SyntaxError, UnicodeError):  # importing the file reports this
        return content.decode("latin-1")


@lru_cache(maxsize=1024)
def _list_imports(text: str, package: str) -> tuple[str, ...]:
    """Return the absolute names that `text` may import. Some are attributes, and not modules."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # importing the file reports this
        return ()
    names = []
    for name in _iter_imported_names(tree):
        with suppress(ImportError):  # a relative import outside a package
            names.append(resolve_name(name, package))
    return tuple(name for name in names if all(map(str.isidentifier, name.split("."))))


def _iter_imported_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield (base := "." * level + (module or ""))
                yield from (f"{base}{'.' if module else ''}{alias.name}" for alias in aliases)
            case ast.Call(
                func=ast.Name(id=function) | ast.Attribute(attr=function),
                args=[ast.Constant(value=str(name)), *_],
            ) if function in DYNAMIC_IMPORT_FUNCTIONS:
                yield name
