"""`--set`: the text of a script with other values for its constants. The file stays as it is."""

import ast
import importlib.machinery
import os
import re
import sys
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .errors import CheckError

_SETTING = re.compile(r"\s*((?:[^\W\d]\w*\.)*[^\W\d]\w*)\s*=(.*)", re.DOTALL)


def parse_constants(settings: Sequence[str]) -> dict[str, str]:
    constants: dict[str, str] = {}
    for setting in settings:
        match = _SETTING.fullmatch(setting)
        if not match:
            raise CheckError(
                f"--set {setting!r} is not NAME=VALUE, as in --set MICRO_BATCH={{micro_batch}}."
            )
        if match[1] in constants:
            raise CheckError(f"--set gives {match[1]} twice. Give each constant one value.")
        constants[match[1]] = match[2].strip()
    return constants


def find_source(target: Sequence[str], cwd: Path) -> Path:
    """The file that `python SCRIPT` or `python -m MODULE` runs, found without running any."""
    if target[0] != "-m":
        path = (cwd / target[0]).resolve()
        return path / "__main__.py" if path.is_dir() else path
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    folders = [str(cwd / folder) for folder in (".", *named, *sys.path)]
    for part in (*target[1].split("."), "__main__"):
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            break
        if spec.submodule_search_locations is None:
            return Path(spec.origin or "").resolve()
        folders = [str(Path(folder, part)) for folder in folders]
    raise CheckError(f"--set needs the file of the module {target[1]}, which was not found.")


def rewrite(script: Path, constants: Mapping[str, str]) -> dict[Path, bytes]:
    """The new contents of each file that holds one of the constants."""
    texts: dict[Path, tuple[str, str]] = {}
    for name, value in constants.items():
        module, _, rest = name.partition(".")
        places = [(script, name)]
        if rest and (beside := script.with_name(f"{module}.py")).is_file():
            places.append((beside.resolve(), rest))
        for path, inner in places:
            text, encoding = texts.get(path) or _read(path)
            if (changed := _assign(text, inner, value, path)) is not None:
                texts[path] = changed, encoding
                break
        else:
            raise CheckError(
                f"--set {name}: {script.name} assigns no {name} outside its functions. For a class "
                "attribute write Class.NAME, and for a module beside the script, module.NAME."
            )
    return {path: text.encode(code, "backslashreplace") for path, (text, code) in texts.items()}


def _read(path: Path) -> tuple[str, str]:
    try:
        with tokenize.open(path) as file:
            return file.read(), file.encoding
    except (OSError, SyntaxError, UnicodeError) as error:
        raise CheckError(f"--set cannot read {path}: {error}") from None


def _assign(text: str, name: str, value: str, path: Path) -> str | None:
    try:
        found = list(_values(ast.parse(text, path), name))
    except (SyntaxError, ValueError) as error:
        raise CheckError(f"--set cannot read {path}: {error}") from None
    lines = [line.encode() for line in text.split("\n")]  # ast counts columns in bytes.
    for old, others in sorted(found, key=lambda f: (f[0].lineno, f[0].col_offset), reverse=True):
        first, last = old.lineno - 1, (old.end_lineno or old.lineno) - 1
        if others:
            raise CheckError(
                f"--set {name}: line {old.lineno} of {path.name} gives several names one value, so "
                "it cannot change this one alone."
            )
        # Every line keeps its number.
        new = f"({_literal(value, old)}" + "\n" * (last - first) + ")"
        whole = lines[first][: old.col_offset] + new.encode() + lines[last][old.end_col_offset :]
        lines[first : last + 1] = whole.split(b"\n")
    return b"\n".join(lines).decode() if found else None


def _values(scope: ast.AST, name: str) -> Iterator[tuple[ast.expr, bool]]:
    """What is assigned to a name, except what is computed from it; and if others get it too."""
    owner, _, rest = name.partition(".")
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.ClassDef):
            yield from _values(node, rest) if node.name == owner and rest else ()
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                pairs = [(target, node.value)]
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    pairs = list(zip(target.elts, node.value.elts, strict=False))
                for left, right in pairs:
                    used = {n.id for n in ast.walk(right) if isinstance(n, ast.Name)}
                    if isinstance(left, ast.Name) and left.id == name and name not in used:
                        yield right, len(targets) > 1
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield from _values(node, name)


def _literal(value: str, old: ast.expr) -> str:
    """A value is a Python literal or else a string, and never code."""
    try:
        parsed = ast.literal_eval(value)
    except (SyntaxError, ValueError, TypeError):
        if isinstance(old, ast.Constant) and isinstance(old.value, int | float):
            raise CheckError(
                f"--set: {value!r} is no number, True or False, but would replace {old.value!r}. "
                "A value is a Python literal, and is not computed."
            ) from None
        return repr(value)
    was_text = isinstance(old, ast.Constant) and isinstance(old.value, str)
    return repr(value if was_text and isinstance(parsed, int | float) else parsed)
