"""The table of plugin methods, and the loading of the entry points that register them."""

import hashlib
import logging
import sys
from dataclasses import replace
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from threading import RLock
from typing import NamedTuple
from uuid import uuid4

from .._utils.errors import InputError
from .cellpose_adapter import list_cellpose_specs
from .spec import MethodSpec

ENTRY_POINT_GROUP = "napari_segjury.methods"
DEFAULT_VERSION = "unversioned"

_logger = logging.getLogger(__name__)


class _Registration(NamedTuple):
    spec: MethodSpec
    distribution_name: str | None
    """None for a method that a script or a notebook registered."""


class PluginTable:
    """The registered plugin methods. Entry points are loaded once, on the first read. Thread-safe."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._registrations: dict[str, _Registration] = {}
        self._failures: dict[str, str] = {}
        self._is_loaded = False
        self._loading_entry_point: EntryPoint | None = None

    def get_specs(self) -> dict[str, MethodSpec]:
        with self._lock:
            self._load_entry_points()
            specs = {key: registration.spec for key, registration in self._registrations.items()}
            # A registered method takes precedence, so installing a library cannot break a program.
            used_keys = set(map(str.casefold, specs))
            return {
                spec.key: spec for spec in self._adapter_specs if spec.key.casefold() not in used_keys
            } | specs

    def get_failures(self) -> dict[str, str]:
        """Return the error message of each entry point that failed to load, by entry point name."""
        with self._lock:
            self._load_entry_points()
            return dict(self._failures)

    def add_spec(self, spec: MethodSpec, caller_module: str) -> MethodSpec:
        """Register ``spec`` for the module ``caller_module``, and return it with its version and digest.

        This loads no entry point, because the caller may be a plugin that is only partly imported.
        """
        with self._lock:
            entry_point = self._loading_entry_point or self._find_entry_point(caller_module)
            distribution = entry_point.dist if entry_point else None
            distribution_name = distribution.name if distribution else None
            for key, registration in self._registrations.items():
                is_own_key = key == spec.key and registration.distribution_name == distribution_name
                if key.casefold() == spec.key.casefold() and not is_own_key:
                    raise InputError(
                        f"The method key {key!r} is already registered by "
                        f"{registration.distribution_name or 'this program'}. Choose another key."
                    )
            spec = replace(
                spec,
                version=spec.version or (distribution.version if distribution else DEFAULT_VERSION),
                code_digest=spec.code_digest or uuid4().hex,
            )
            self._registrations[spec.key] = _Registration(spec, distribution_name)
            return spec

    def clear(self) -> None:
        """Remove all registrations and failures, so that the next read loads the entry points again."""
        with self._lock:
            self._registrations, self._failures, self._is_loaded = {}, {}, False
            vars(self).pop("_entry_points", None)
            vars(self).pop("_adapter_specs", None)

    @cached_property
    def _adapter_specs(self) -> list[MethodSpec]:
        """The methods of other libraries that are installed."""
        return list_cellpose_specs()

    @cached_property
    def _entry_points(self) -> list[EntryPoint]:
        return sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry_point: entry_point.name)

    def _find_entry_point(self, module_name: str) -> EntryPoint | None:
        """Return an entry point in the top-level package of ``module_name``, which a user imported."""
        package = module_name.partition(".")[0]
        return next((each for each in self._entry_points if _get_package_name(each) == package), None)

    def _load_entry_points(self) -> None:
        if self._is_loaded:
            return
        self._is_loaded = True  # first, because a plugin may read the table while it loads
        try:
            for entry_point in self._entry_points:
                self._load_entry_point(entry_point)
        except KeyboardInterrupt:
            self._is_loaded = False
            raise

    def _load_entry_point(self, entry_point: EntryPoint) -> None:
        previous = dict(self._registrations)
        self._loading_entry_point = entry_point
        try:
            target = entry_point.load()
            if entry_point.attr:
                target()
            digest = _compute_package_digest(entry_point)
        except (Exception, SystemExit) as error:
            self._registrations = previous
            self._failures[entry_point.name] = message = (
                f"The plugin {entry_point.name!r} ({entry_point.value}) failed to load and was skipped: "
                f"{format_exception(error)}"
            )
            _logger.warning("%s", message)
            return
        finally:
            self._loading_entry_point = None
        # Unlike a registration at run time, these have a digest that is the same in the next process.
        for key, registration in self._registrations.items():
            if registration is not previous.get(key):
                spec = replace(registration.spec, code_digest=digest)
                self._registrations[key] = registration._replace(spec=spec)


def format_exception(error: BaseException) -> str:
    """Return the type and the message of an exception from third-party code, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


def _get_package_name(entry_point: EntryPoint) -> str:
    return entry_point.value.partition(":")[0].partition(".")[0].strip()


def _compute_package_digest(entry_point: EntryPoint) -> str:
    """Hash the distribution version, and the size and modification time of the package's files.

    The version alone does not change when an editable installation is edited.
    """
    package = sys.modules[_get_package_name(entry_point)]
    if hasattr(package, "__path__"):
        paths = [path for directory in package.__path__ for path in Path(directory).rglob("*")]
    else:
        paths = [Path(str(package.__file__))]
    stats = [
        (path, path.stat()) for path in sorted(paths) if path.is_file() and "__pycache__" not in path.parts
    ]
    files = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
    version = entry_point.dist.version if entry_point.dist else None
    return hashlib.sha256(repr((version, files)).encode()).hexdigest()
