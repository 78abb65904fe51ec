"""The public names, signatures, options and JSON fields are those of surface.txt."""

import inspect
import pkgutil

import surface

import dlop


def test_no_promise_is_broken_or_made_by_accident():
    promised, current = set(surface.PROMISED.read_text(encoding="utf-8").splitlines()), surface.current()
    assert sorted(promised - current) == [], "these are promised, and must keep working"
    advice = "make these private, or promise them with `scripts/env python tests/support/surface.py`"
    assert sorted(current - promised) == [], advice


def test_a_public_module_shows_only_what_it_lists():
    modules = surface.public_modules()
    for module in modules:
        lazy = dlop._LAZY_MODULES if module is dlop else ()
        assert surface.shown(dir(module)) == sorted([*module.__all__, *lazy])
    for package in modules[1:]:
        inside = pkgutil.iter_modules(getattr(package, "__path__", []))
        assert surface.shown(module.name for module in inside) == []


def test_a_pickle_names_a_class_by_its_public_module():
    for module in surface.public_modules():
        for _, cls in inspect.getmembers(module, inspect.isclass):
            assert cls.__module__ == module.__name__
