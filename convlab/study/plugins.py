"""Loading, fingerprinting and serializing the user's data functions and fitters."""

import hashlib
import inspect
import os
import re
import sys
from annotationlib import Format
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from pickle import PicklingError
from types import ModuleType
from typing import Any

import cloudpickle
import joblib

from convlab.errors import ConvlabError
from convlab.formula.columns import suggest_name
from convlab.models.fitting import resolve_optimizer
from convlab.study.fitters import PACKAGES, ExternalFitter, PythonFunction, RCode, RFunction
from convlab.study.settings import reject_duplicates

_PATH_SETTINGS = ("rscript", "library")
_R_REFERENCE = re.compile(r"(.+\.[Rr]):([A-Za-z][\w.]*)")


def resolve_reference(reference: str, base_directory: Path) -> Any:
    """Import the callable `module:name` from a file in `base_directory` or an installed module."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", reference):
        raise ConvlabError(f"{reference!r} does not have the form module:function.")
    module_name, name = reference.split(":")
    path = base_directory / f"{module_name}.py"
    try:
        module = _load_module(path) if path.is_file() else import_module(module_name)
    except Exception as error:
        raise ConvlabError(f"Cannot import {module_name}: {error}") from error
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise ConvlabError(f"{module_name} has no function {name}. {suggest_name(name, functions)}")
    return getattr(module, name)


def _load_module(path: Path) -> ModuleType:
    """Execute `path` as a module that is pickled by value, so workers do not need the file.

    The module's name includes a digest of its source, so it shadows no other module.
    """
    name = f"{path.stem}_{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}"
    spec = spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return module


def compute_fingerprint(value: Any) -> Any:
    """Return JSON-compatible data that change when the code or settings of `value` change."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [compute_fingerprint(item) for item in value]
    if isinstance(value, dict):
        return {str(key): compute_fingerprint(item) for key, item in value.items()}
    if isinstance(value, partial):
        return compute_fingerprint([value.func, value.args, value.keywords])
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        # Functions and modules are excluded because they can refer back to `value`.
        captured_values = {
            name: item
            for name, item in {**closure.globals, **closure.nonlocals}.items()
            if not (callable(item) or inspect.ismodule(item))
        }
        state = {"uses": captured_values, "defaults": value.__defaults__}
        return _fingerprint_code(value) | compute_fingerprint(state)
    if isinstance(value, ExternalFitter):
        state = {each.name: getattr(value, each.name) for each in fields(value)}  # type: ignore[arg-type]
        # The version identifies an installation. Its path changes when the study is moved.
        state = {name: item for name, item in state.items() if name not in _PATH_SETTINGS}
        return compute_fingerprint({"name": value.arithmetic} | state)
    if hasattr(value, "minimize"):
        state = asdict(value) if is_dataclass(value) else getattr(value, "__dict__", {})  # type: ignore[arg-type]
        is_built_in = type(value).__module__.startswith("convlab.")
        identity = {"name": value.name} if is_built_in else _fingerprint_code(type(value))
        return identity | compute_fingerprint(state)
    try:
        return joblib.hash(value)
    except Exception:
        return type(value).__qualname__


def _fingerprint_code(definition: Any) -> dict[str, str]:
    """Return the name of a function or class, and a digest of its source file or its bytecode."""
    content = b""
    if code := getattr(definition, "__code__", None):
        constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        content = code.co_code + repr(constants).encode()
    with suppress(OSError, TypeError):
        # The main script is edited to add replicates, so there only the definition is hashed.
        is_in_script = definition.__module__ == "__main__"
        scope = definition if is_in_script else sys.modules[definition.__module__]
        content = inspect.getsource(scope).encode()
    return {"name": definition.__qualname__, "code": hashlib.sha256(content).hexdigest()[:16]}


def serialize_for_worker(value: Any) -> bytes:
    """Pickle `value` with cloudpickle, or raise `ConvlabError` if user code prevents that."""
    try:
        return cloudpickle.dumps(value)
    except NameError as error:  # cloudpickle evaluates the annotations of functions sent by value
        raise ConvlabError(
            f"Your code cannot be sent to a worker: {error}. If that is in an annotation, put the "
            "annotation in quotes."
        ) from None
    except (TypeError, PicklingError) as error:
        raise ConvlabError(f"Your code cannot be sent to a worker: {error}.") from None


def get_signature(definition: Any) -> inspect.Signature:
    """Return the signature of a function or class without evaluating its annotations."""
    return inspect.signature(definition, annotation_format=Format.STRING)


@dataclass(frozen=True)
class OptimizerSpecification:
    """A configured optimizer or an `ExternalFitter`, with its label in the table of fits."""

    label: str
    optimizer: Any


def resolve_specifications(
    entries: list[Any], base_directory: Path
) -> list[OptimizerSpecification]:
    """Resolve `entries`: names, objects, or tables of `name`, `label` and optimizer settings."""
    specifications = [resolve_specification(entry, base_directory) for entry in entries]
    labels = [specification.label for specification in specifications]
    reject_duplicates(labels, "optimizer", " Give each its own `label`.")
    return specifications


def resolve_specification(entry: Any, base_directory: Path) -> OptimizerSpecification:
    """Resolve one entry of `optimizers`, with its paths relative to `base_directory`."""
    settings = dict(entry) if isinstance(entry, dict) else {"name": entry}
    label = settings.pop("label", None)
    if "name" in settings:
        target = _resolve_name(settings.pop("name"), base_directory)
    elif "function" in settings:
        target = _resolve_fitter_function(settings, base_directory)
    else:
        raise ConvlabError(f"The optimizer {entry!r} has no `name` and no `function`.")
    if isinstance(target, type):
        if issubclass(target, ExternalFitter):
            settings = _resolve_r_settings(settings, base_directory)
        target = _instantiate_optimizer(target, settings)
    elif settings:
        raise ConvlabError(f"Only an optimizer class takes settings: {', '.join(settings)}.")
    optimizer = target if isinstance(target, ExternalFitter) else resolve_optimizer(target)
    label = label or getattr(optimizer, "name", type(target).__name__)
    return OptimizerSpecification(str(label), optimizer)


def _resolve_name(name: Any, base_directory: Path) -> Any:
    if not isinstance(name, str):
        return name
    if name.lower() in PACKAGES:
        return PACKAGES[name.lower()]
    if ":" in name:
        return resolve_reference(name, base_directory)
    try:
        return type(resolve_optimizer(name))
    except ConvlabError as error:
        package_names = ", ".join(package.arithmetic for package in PACKAGES.values())
        raise ConvlabError(f"{error} The other packages are {package_names}.") from None


def _resolve_fitter_function(settings: dict[str, Any], base_directory: Path) -> type:
    """Return the class for `settings["function"]`, and import it in place if it is in Python."""
    reference = settings["function"]
    if isinstance(reference, str):
        if _R_REFERENCE.fullmatch(reference):
            return RFunction
        settings["function"] = resolve_reference(reference, base_directory)
        # This prevents a study file from passing its text to an arbitrary importable function.
        if list(get_signature(settings["function"]).parameters)[:1] != ["data"]:
            raise ConvlabError(f"The first parameter of the fitter {reference} must be `data`.")
    return PythonFunction


def _resolve_r_settings(settings: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `settings` with absolute paths, and with the source text of each R function."""
    resolved = dict(settings)
    for key, value in settings.items():
        if key in _PATH_SETTINGS:
            if not isinstance(value, str | os.PathLike):
                raise ConvlabError(f"`{key}` must be a path, not {value!r}.")
            is_command = key == "rscript" and Path(value).name == value
            path = base_directory.absolute() / Path(value).expanduser()
            resolved[key] = value if is_command else str(path)
        elif isinstance(value, str) and (match := _R_REFERENCE.fullmatch(value)):
            try:
                resolved[key] = RCode(match[2], (base_directory / match[1]).read_text("utf-8-sig"))
            except (OSError, ValueError) as error:
                raise ConvlabError(f"Cannot read {match[1]}: {error}") from None
    return resolved


def _instantiate_optimizer(optimizer_class: type, settings: dict[str, Any]) -> Any:
    name = optimizer_class.__name__
    if issubclass(optimizer_class, ExternalFitter):
        name = optimizer_class.arithmetic
    elif hasattr(optimizer_class, "minimize"):
        name = getattr(optimizer_class, "name", name)
    else:
        raise ConvlabError(f"{name} is not an optimizer: it has no minimize method.")
    signature = get_signature(optimizer_class)
    try:
        signature.bind(**settings)
    except TypeError as error:
        for key in settings.keys() - signature.parameters.keys():
            hint = suggest_name(key, signature.parameters)
            raise ConvlabError(f"{name} has no setting `{key}`. {hint}") from None
        raise ConvlabError(f"{name}: {error}.") from None
    return optimizer_class(**settings)
