"""Lazy loading of public names (PEP 562), so that importing convlab loads no numerical library."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def create_lazy_getattr(package: str, module_by_name: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that imports each public name on first access.

    Parameters
    ----------
    package
        The name of the module that exposes the names, and in which each value is cached.
    module_by_name
        For each name, its defining module relative to `convlab`. A name that maps to itself
        denotes that module.
    """

    def load_attribute(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"convlab.{module_by_name[name]}")
        value = module if module_by_name[name] == name else getattr(module, name)
        setattr(sys.modules[package], name, value)
        return value

    return load_attribute
