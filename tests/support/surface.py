"""What programs and scripts can name: a release printed tests/release/files/surface.json with this."""

import inspect
import json
from importlib import import_module

import typer.main

PACKAGES = ("client", "drafter", "engines", "engines.transformers", "engines.vllm", "exl3", "server")


def parameters(function):
    """In order. A keyword-only one starts with *, and an optional one ends in =."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        "*" * (each.kind == each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in found
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def python_names():
    names = {}
    for package in (import_module(f"dspark.{name}") for name in PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            names[path] = parameters(value)
            owners = [each for each in getattr(value, "__mro__", ()) if each.__module__.startswith("dspark")]
            for owner in owners:
                for member in (*vars(owner), *inspect.get_annotations(owner)):
                    if not member.startswith("_"):
                        attribute = getattr(value, member, None)
                        names[f"{path}.{member}"] = parameters(attribute) if callable(attribute) else []
    return names


def commands(command=None, path="dspark"):
    command = command or typer.main.get_command(import_module("dspark.tools.cli").app)
    spellings = ([*each.opts, *each.secondary_opts, each.envvar] for each in command.params)
    found = {path: [name for names in spellings for name in names if name]}
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{path} {name}")
    return found


if __name__ == "__main__":
    lines = (
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (python_names() | commands()).items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
