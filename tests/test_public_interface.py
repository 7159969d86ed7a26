"""Released programs must keep working, so every public name, argument and flag is on record.

No line leaves the record. To add the new ones: python -m tests.test_public_interface
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import shardwise as sw
from shardwise._checkpoint.background import BackgroundSave
from shardwise._tensor.report import TensorPlan
from shardwise._tools import command_line
from shardwise._tools.plan.hardware import Rates
from shardwise._tools.plan.report import Plan, Strategy
from shardwise._tools.verify.report import Report
from tests.support.commands import run_command

RECORD = Path(__file__).with_name("public_interface.txt")
RETURNED = BackgroundSave, TensorPlan, Plan, Strategy, Report  # users get them, but import none


def public_modules():
    found = pkgutil.walk_packages(sw.__path__, "shardwise.")
    return [sw, *(importlib.import_module(each.name) for each in found if "._" not in each.name)]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("shardwise")


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and " at 0x" in repr(default):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(plain, inspect.signature(function).parameters.values())))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    bases = [base.__name__ for base in value.__bases__ if not is_ours(base) and base is not object]
    bases += [base.__name__ for base in value.__mro__[1:] if base.__name__ in sw.__all__]
    foreign = [base for base in value.__mro__ if not is_ours(base)]
    generated = any(map(dataclasses.is_dataclass, foreign))  # from another library's fields
    constructor = signature(value.__init__) if is_ours(value.__init__) and not generated else ""
    yield f"class {name}{constructor}{' < ' * bool(bases)}{', '.join(bases)}"
    members = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
    if dataclasses.is_dataclass(value) and not generated:
        members |= {field.name for field in dataclasses.fields(value)}
    # What overrides another library's method has that library's interface.
    members -= {member for base in foreign for member in vars(base)}
    for member in sorted(each for each in members if not each.startswith("_")):
        found = getattr(value, member, None)
        yield f"{name}.{member}{signature(found) if inspect.isroutine(found) else ''}"


def flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, subparser in action.choices.items():
                yield from flags(f"{name} {command}", subparser)
        elif not isinstance(action, argparse._HelpAction):
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"{name} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def interface():
    for module in public_modules():
        defined = [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
        ]
        for name in sorted(getattr(module, "__all__", defined)):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for kind in RETURNED:
        yield from list(describe(f"returned {kind.__name__}", kind))[1:]
    yield from flags("$ shardwise", command_line._parser())
    yield from (f"$ shardwise plan --rates {rate.name}=" for rate in dataclasses.fields(Rates))


def only_gained_keywords(old, new):
    """Whether line `new` is line `old` with further optional arguments, none of them earlier."""
    pattern = r"([^(]+)\((.*)\)(.*)"
    before, after = re.fullmatch(pattern, old), re.fullmatch(pattern, new)
    if not before or not after or before.group(1, 3) != after.group(1, 3):
        return False
    was, now = (ast.parse(f"def f({each[2]}): ...").body[0].args for each in (before, after))
    known = {each.arg for each in was.kwonlyargs}
    for index in reversed(range(len(now.kwonlyargs))):
        if now.kwonlyargs[index].arg not in known and now.kw_defaults[index] is not None:
            del now.kwonlyargs[index], now.kw_defaults[index]
    while len(now.args) > len(was.args) and now.defaults and not was.vararg:
        del now.args[-1], now.defaults[-1]
    return ast.dump(was) == ast.dump(now)


def test_the_public_interface_is_the_recorded_one():
    current, recorded = set(interface()), set(RECORD.read_text().splitlines())
    assert not current - recorded
    for old in recorded - current:
        assert any(only_gained_keywords(old, new) for new in current), old


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("f(a, *, c=2, b=1)", True),
        ("f(a, c=2, *, b=1)", True),
        ("f(a, c, *, b=1)", False),
        ("f(a, *, c, b=1)", False),
        ("f(a, *, b=2)", False),
        ("f(a, *, c=2)", False),
        ("f(c, a, *, b=1)", False),
        ("g(a, *, b=1)", False),
    ],
)
def test_a_recorded_signature_may_only_gain_optional_keywords(new, compatible):
    assert only_gained_keywords("f(a, *, b=1)", new) == compatible


def test_importing_shardwise_imports_no_optional_library():
    optional = {"transformers", "peft", "lightning", "deepspeed", "hjson", "accelerate", "triton"}
    script = f"import sys, shardwise; print(sorted({optional} & set(sys.modules)))"
    assert run_command(sys.executable, "-c", script).stdout.strip() == "[]"


if __name__ == "__main__":
    lines = dict.fromkeys([*RECORD.read_text().splitlines(), *interface()])
    RECORD.write_text("".join(f"{line}\n" for line in lines))
