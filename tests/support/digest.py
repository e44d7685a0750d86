"""A digest of a call: of its arguments, and of the tests' own code that it can reach.

Comments and blank lines do not count, nor does the rest of a file.
"""

import ast
import hashlib
import importlib
import inspect
import textwrap

#: They start ranks, and decide no number.
_PLUMBING = {"tests.support.rank", "tests.support.ranks"}


def digest_of(function, *arguments):
    sources = {}
    call = _describe((function, arguments), sources, {function.__module__})
    return hashlib.sha256(repr((call, sorted(sources.items()))).encode()).hexdigest()


def _describe(value, sources, modules):
    """Canonical text. What is defined in `modules` or under tests/ is added to `sources`."""
    if isinstance(value, dict):
        value = ("dict", *sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple):
        return f"[{', '.join(_describe(item, sources, modules) for item in value)}]"
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        raise TypeError(f"A record cannot depend on {value!r}. Use plain data and functions.")
    name = f"{value.__module__}.{value.__qualname__}"
    if _is_ours(value.__module__, modules) and name not in sources:
        text = textwrap.dedent(inspect.getsource(value))
        lines = [line.partition("  # ")[0].rstrip() for line in text.splitlines()]
        sources[name] = [line for line in lines if line and not line.lstrip().startswith("#")]
        used = _names_used(ast.parse(text), _namespace(value), modules)
        sources[name] += [_describe(used, sources, modules)]
    return name


def _is_ours(module, modules):
    return module in modules or (module.startswith("tests.") and module not in _PLUMBING)


def _namespace(value):
    return value.__globals__ if inspect.isfunction(value) else vars(inspect.getmodule(value))


def _names_used(tree, namespace, modules):
    """The globals that the code reads, with the members of our modules, and what it imports."""
    namespace, used = dict(namespace), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and _is_ours(node.module or "", modules):
            module = importlib.__import__(node.module, fromlist=[a.name for a in node.names])
            namespace |= {a.asname or a.name: getattr(module, a.name) for a in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in namespace:
            used[node.id] = namespace[node.id]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = namespace.get(node.value.id)
            if inspect.ismodule(owner) and _is_ours(owner.__name__, modules):
                used[ast.unparse(node)] = getattr(owner, node.attr)
    return {name: value for name, value in used.items() if not inspect.ismodule(value)}
