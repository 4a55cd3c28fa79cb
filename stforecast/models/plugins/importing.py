"""Imports a plug-in so that the code in memory is the code that was hashed."""

import importlib
import sys
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType

from stforecast.errors import UserError
from stforecast.models.plugins.errors import describe_exception
from stforecast.models.plugins.source import PluginSource, is_installed, read_source

MAX_IMPORT_ATTEMPTS = 3

_imported: dict[tuple[str, Path, bool], tuple[ModuleType, PluginSource]] = {}
_in_progress: set[str] = set()
_appended_directories: list[str] = []  # to sys.path


def import_current_source(
    module_name: str, root: Path, whole_package: bool
) -> tuple[ModuleType, PluginSource]:
    """Return a module and its source, importing it again if one of its files has changed.

    An installed module is imported once. Objects from an earlier import keep their earlier code.

    Args:
        module_name: A dotted name.
        root: Its top-level package or module, as `read_source` takes it.
        whole_package: Passed to `read_source`.

    Raises:
        UserError: The import failed.
    """
    key = module_name, root, whole_package
    for _ in range(MAX_IMPORT_ATTEMPTS):  # an import may extend sys.path, and so the source
        if key in _imported and is_installed(root):
            return _imported[key]
        source = read_source(*key)
        if _imported.get(key) == (sys.modules.get(module_name), source):
            return _imported[key]
        if not is_installed(root):
            _unload_modules(module_name, source)
        _imported[key] = _import_module(module_name, root), source
    raise UserError(f"the source files of {module_name} change whenever it is imported")


def _unload_modules(module_name: str, source: PluginSource) -> None:
    top_names = {name.partition(".")[0] for name in source.files}
    for top in top_names:
        if top in sys.builtin_module_names or _is_installed_module(sys.modules.get(top)):
            raise UserError(
                f"{module_name} cannot be imported: the local module {top} has the name of an "
                f"installed one. Rename {top}"
            )
    for name in [name for name in sys.modules if name.partition(".")[0] in top_names]:
        del sys.modules[name]
    for path in source.files.values():
        # Python reuses bytecode after an edit that keeps the file's size and its second of mtime.
        with suppress(OSError):
            Path(cache_from_source(str(path))).unlink()
    importlib.invalidate_caches()


def _is_installed_module(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return bool(file) and is_installed(Path(str(file)))


def _import_module(module_name: str, root: Path) -> ModuleType:
    """The directory is first on `sys.path` meanwhile, and then last, for imports in functions."""
    if module_name in _in_progress:
        raise UserError(
            f"importing {module_name} starts a job that imports it again. Put that call under "
            '`if __name__ == "__main__":`'
        )
    directory = str(root.parent)
    sys.path.insert(0, directory)
    _in_progress.add(module_name)
    try:
        return importlib.import_module(module_name)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"cannot import {module_name}: {describe_exception(error)}") from error
    finally:
        _in_progress.remove(module_name)
        sys.path.remove(directory)
        _append_directory(directory)


def _append_directory(directory: str) -> None:
    """Put it after the user's entries of `sys.path`, and before those of earlier plug-ins."""
    if directory in sys.path and directory not in _appended_directories:
        return
    earlier = [entry for entry in sys.path if entry in _appended_directories and entry != directory]
    _appended_directories[:] = directory, *earlier
    sys.path[:] = [x for x in sys.path if x not in _appended_directories] + _appended_directories
