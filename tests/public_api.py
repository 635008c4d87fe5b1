"""Lists the interface that the user docs show, one fact a line. Pin additions to it with

python -m tests.public_api > tests/public_api.txt

and check that the diff takes nothing away. With --all it also lists what the docs do not show.
"""

import ast
import enum
import functools
import importlib
import inspect
import re
import sys
import textwrap

import typer

from glassrt import cli
from glassrt.trt.trtexec import flags as trtexec
from tests.support.command_line import ROOT

MODULES = ("glassrt", "glassrt.plugins", "glassrt.backend", "glassrt.trt", "glassrt.serving")
MODULES += ("glassrt.trt8",)
# Callers are handed these, so their constructors are no part of the interface.
MADE_BY_GLASSRT = re.compile(
    r"Engine|Context|Binding|DebugError|EngineInspector|ParserError|I[A-Z]\w+"
)
FOR_CONTRIBUTORS = ("architecture", "contributing")
PROTOCOLS = {f"__{name}__" for name in ("enter", "exit", "len", "iter", "getitem", "setitem")}


def listing():
    modules = [line for name in MODULES for line in _module(importlib.import_module(name))]
    commands = _command("glassrt", typer.main.get_command(cli.app))
    return [*modules, *commands, *_trtexec(), *_routes()]


def documented(lines):
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "examples").rglob("*.py")]
    text = "\n".join(page.read_text() for page in pages if page.stem not in FOR_CONTRIBUTORS)

    @functools.cache
    def shown(pattern):
        return re.search(pattern, text) is not None

    def is_shown(line):
        path = re.search(r"glassrt(?:\.(?:plugins|backend|trt8?|serving)\b)?\.([\w.]+)", line)
        if path is None:  # a route, or a flag that --help shows
            return True
        owner, *members = (name for name in path[1].split(".") if name not in PROTOCOLS)
        handed_over = members and MADE_BY_GLASSRT.fullmatch(owner)
        # A member counts where code reads it, or where a table or a sentence names it as code.
        return (handed_over or shown(rf"\b{owner}\b")) and all(
            shown(rf"\.{name}\b|`{name}[`(\[]|def {name}\(") for name in members
        )

    return list(filter(is_shown, lines))


def broken_promises(pinned, current):
    """The pinned lines that code written against them could no longer rely on."""
    signatures = dict(filter(None, map(_signature_in, current)))

    def holds(line):
        name, old = _signature_in(line) or (None, None)
        return line in current or (name in signatures and _extends(signatures[name], old))

    return [line for line in pinned if not holds(line)]


def _signature_in(line):
    if not line.startswith("def "):
        return None
    name, bracket, rest = line.removeprefix("def ").partition("(")
    return name, ast.parse(f"def function{bracket}{rest}: pass").body[0].args


def _extends(new, old):
    """Every parameter is as it was, and those that are new come last and have defaults."""

    def parameters(arguments):
        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        places = [(n, n < len(arguments.posonlyargs)) for n in range(len(positional))]
        places += ["keyword"] * len(arguments.kwonlyargs)
        named = zip(positional + arguments.kwonlyargs, places, defaults + arguments.kw_defaults)
        found = {x.arg: (place, default and ast.unparse(default)) for x, place, default in named}
        rest = {"*": arguments.vararg, "**": arguments.kwarg}
        return found | {
            stars: (len(positional) * (stars == "*"), "()") for stars in rest if rest[stars]
        }

    before, after = parameters(old), parameters(new)
    added = (default for name, (_, default) in after.items() if name not in before)
    return before.items() <= after.items() and None not in added


def _module(module):
    for name in sorted(getattr(module, "__all__", None) or _own_names(module)):
        path, item = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(item):
            yield from _class(path, item)
        elif callable(item):
            yield _function(path, item)
        else:
            yield f"{path} = {_value(item)}" if isinstance(item, enum.Enum) else path


def _own_names(module):
    for name, item in vars(module).items():
        home = getattr(getattr(item, "__self__", item), "__module__", "")
        if not name.startswith("_") and (home.startswith(module.__name__) or item is module):
            yield name


def _class(path, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{name} = {member.value}" for name, member in kind.__members__.items())
        return
    yield f"class {path}"
    ours = [base for base in kind.__mro__ if base.__module__.startswith("glassrt")]
    if issubclass(kind, BaseException):
        yield from (f"class {path} extends {base.__name__}" for base in kind.__mro__[1:-2])
    members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
    if "__init__" in members and not MADE_BY_GLASSRT.fullmatch(kind.__name__):
        yield _function(path, kind.__init__, skip=1)
    fields = {name for base in ours for name in _fields(base)}
    for name in sorted(members.keys() | fields):
        if name.startswith("_") and name not in PROTOCOLS:
            continue
        member = members.get(name)
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            skip = int(inspect.isfunction(member))
            yield _function(f"{path}.{name}", getattr(kind, name), skip)
        elif isinstance(member, type) and issubclass(member, enum.Enum):
            yield from _class(f"{path}.{name}", member)
        else:
            yield f"{path}.{name}"
            if getattr(member, "fset", None):
                yield f"{path}.{name} can be set"


@functools.cache
def _fields(kind):
    """What its methods assign to `self`, and what it declares."""
    methods = [inspect.unwrap(x) for x in vars(kind).values() if inspect.isfunction(x)]
    written = [x for x in methods if x.__code__.co_filename.endswith(".py")]
    trees = [ast.parse(textwrap.dedent(inspect.getsource(method))) for method in written]
    return set(inspect.get_annotations(kind)) | {
        node.attr
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


class _Text(str):
    __repr__ = str.__str__


def _function(path, function, skip=0):
    bare = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _value(p.default)
        )
        for p in list(inspect.signature(function).parameters.values())[skip:]
    ]
    return f"def {path}{inspect.Signature(bare)}"


def _value(item):
    if isinstance(item, enum.Enum):
        return _Text(f"{type(item).__name__}.{item.name}")
    return _Text(repr(str(item)) if hasattr(item, "__fspath__") else repr(item))


def _command(path, command):
    required = sorted(max(p.opts, key=len) for p in command.params if _is_option(p) and p.required)
    arguments = [p for p in command.params if not _is_option(p)]
    least = sum(p.required for p in arguments)
    yield f"$ {path}: needs {least} of its arguments" + "".join(f", {flag}" for flag in required)
    for number, argument in enumerate(arguments):
        yield f"$ {path}: argument {number} takes {'many' if argument.nargs < 0 else 'one'}"
    for option in filter(_is_option, command.params):
        form = "switch" if option.is_flag else "values" if option.multiple else "value"
        default = "" if option.required else f", default {_value(option.default)}"
        first, *others = sorted(option.opts, key=len, reverse=True)
        yield f"$ {path} {first}: {form}{default}"
        yield from (f"$ {path} {other}: is {first}" for other in others)
        yield from (f"$ {path} {other}: negates {first}" for other in option.secondary_opts)
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _command(f"{path} {name}", inner)


def _is_option(parameter):
    return parameter.param_type_name == "option"


def _trtexec():
    for name, flag in (trtexec.WORKING | trtexec.IDLE).items():
        yield f"$ glassrt exec --{name}: {'value' if flag.read else 'switch'}"
    for name, flag in trtexec.WORKING.items():
        yield f"$ glassrt exec --{name}: has an effect, default {_value(flag.default)}"
    for alias, name in trtexec.ALIASES.items():
        yield f"$ glassrt exec --{alias}: is --{name}"


def _routes():
    from glassrt.serving.frontend.endpoints import ROUTES

    for path, (methods, _) in ROUTES.items():
        yield from (f"{method} {path}" for method in sorted(methods))


if __name__ == "__main__":
    print("\n".join(listing() if "--all" in sys.argv else documented(listing())))
