"""Names that detached code needs and will not have as the live job does. It would find out only on its slice."""

from __future__ import annotations

import ast
import builtins
import dis
import re
import types
import warnings
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tpu_nb._protocol import facts

_MOST_CELLS = 2000
_LONGEST_CELL = 50_000
_MOST_TOLD = 5
_BUILT_IN = {*vars(builtins), "get_ipython", "display"}
_STAR = re.compile(r"^from \S+ import \*", re.MULTILINE)
_WRAPPERS = re.compile(r"\A\s*%%(?:time|capture)\b.*|(?<=^)([ \t]*)%time +", re.MULTILINE)


@dataclass
class Names:
    """Of some code's globals."""

    needed: dict[str, None] = field(default_factory=dict)  # read before it has set them
    read: set[str] = field(default_factory=set)  # outside its functions, at any time
    bound: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)  # an item or an attribute of each is set
    inside: dict[str, set[str]] = field(default_factory=dict)  # what each of its functions and classes reads
    syntax_error: str = ""


class _Cell(NamedTuple):
    label: str
    code: str
    given: list[str]  # the variables that were sent with it
    is_setup: bool


class PastCells:
    """The live cells so far. They are only kept here, and read when something is submitted."""

    def __init__(self) -> None:
        self._cells: deque[_Cell] = deque(maxlen=_MOST_CELLS)

    def add(self, work: facts.Work) -> None:
        code = work.get("code", "")
        given = work["values"]["names"] if "values" in work else []
        self._cells.append(_Cell(work["label"], code if len(code) <= _LONGEST_CELL else "", given, "setup" in work))

    def warnings(
        self, sources: Sequence[str], given: Collection[str], notebook: Mapping[str, object], in_setups: set[str]
    ) -> Iterator[str]:
        """`sources` run in this order, and the last is the job's own. `notebook` is the kernel's namespace.

        The job is `given` its own inputs, and those that are recorded `in_setups`.
        """
        if not self._cells and not notebook:
            return
        cells = list(map(read_names, sources))
        used, missing = _used_and_missing(cells)
        missing -= in_setups
        is_guarded = any("NameError" in source for source in sources)
        by_origin: dict[tuple[str, bool], list[str]] = {}
        for name in (it for it in used if it not in given):
            if name in missing and name not in _BUILT_IN:
                origin = "" if is_guarded else self._origin(name, sources) or ("notebook" if name in notebook else "")
            else:  # what the code goes on to change itself, it has probably changed in a live run too
                origin = "" if name in cells[-1].bound | cells[-1].changed else self._last_change(name)
            if origin:
                by_origin.setdefault((origin, name in missing and name not in _BUILT_IN), []).append(name)
        for (origin, are_missing), names in list(by_origin.items())[:_MOST_TOLD]:
            yield _warning(origin, names, are_missing)

    def _origin(self, name: str, sources: Sequence[str]) -> str:
        """The last cell that made it. One that only changes it, as `state = step(state)` does, is not that."""
        cells = list(self._cells)[::-1]
        for cell in cells:
            if name in cell.given:
                return "" if cell.is_setup else "push"
            if name in cell.code and name in (names := read_names(cell.code)).bound and name not in names.needed:
                return cell.label
        if any(_STAR.search(source) for source in sources):
            return ""
        return next((cell.label for cell in cells if _STAR.search(cell.code) and not cell.is_setup), "")

    def _last_change(self, name: str) -> str:
        """The cell, unless it is a setup cell."""
        for cell in list(self._cells)[::-1]:
            names = read_names(cell.code) if name in cell.code else Names()
            if name in cell.given or name in (names.bound - names.imported) | names.changed:
                return "" if cell.is_setup else "push" if name in cell.given else cell.label
        return ""


def _warning(origin: str, names: list[str], are_missing: bool) -> str:
    listed, it = ", ".join(f"`{name}`" for name in names), "it" if len(names) == 1 else "them"
    if origin in ("notebook", "push"):
        source = "from the notebook alone" if origin == "notebook" else "as pushed to the live job"
        cure = f"send {it} with `-i {','.join(names)}` or inputs=, or import or set {it} in the code"
    else:
        source = f"{'from' if are_missing else 'as last set in'} {origin}, which is not a setup cell"
        cure = "add `--setup NAME` to that cell and run it again, or copy its lines into the code"
    fate = f"will not have {it}, and fail with a NameError" if are_missing else "will not see that change"
    return f"The code uses {listed} {source}. A detached job {fate}: {cure}."


def why_unused(name: str, sources: list[str], own: int) -> str:
    """Why a variable that is set before the last `own` sources may not matter. Empty if it seems to."""
    cells = list(map(read_names, sources))
    if any(name in cell.read for cell in cells[: len(cells) - own]):
        return "an earlier cell uses it before a trial's values are set"
    for cell, source in zip(cells[len(cells) - own :], sources[len(cells) - own :], strict=True):
        if name in cell.needed or re.search(rf"\b(globals|locals|vars|dir)\(\)|^\s*[!%].*\b{name}\b", source, re.M):
            return ""
        if name in cell.bound:
            return "the code sets it itself"
    return "" if any(name in read for cell in cells for read in cell.inside.values()) else "the code does not read it"


def _used_and_missing(cells: list[Names]) -> tuple[list[str], set[str]]:
    """What the last cell takes from before it; and those of them, or of the others' needs, that none has set."""
    known, missing, inside = set[str](), dict[str, None](), dict[str, set[str]]()
    for cell in cells:
        missing |= {name: None for name in cell.needed if name not in known}
        known |= cell.bound
        inside |= cell.inside
    # A function of a setup cell counts only if something calls for it.
    own = cells[-1]
    used = list(dict.fromkeys([*own.needed, *sorted(set().union(*own.inside.values()) - own.bound)]))
    seen = set(used)
    for name in used:
        used += sorted(inside.get(name, set()) - seen - (own.bound - own.needed.keys()))
        seen |= inside.get(name, set())
    return list(dict.fromkeys([*missing, *used])), {*missing, *(name for name in used if name not in known)}


def read_names(source: str) -> Names:
    from IPython.core.inputtransformer2 import TransformerManager  # slow to import

    names = Names()
    try:
        with warnings.catch_warnings(action="ignore"):
            python = TransformerManager().transform_cell(_WRAPPERS.sub(r"\1", source))
            code = compile(tree := ast.parse(python), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        return Names(syntax_error=f"{error.msg}: {(error.text or '').strip()[:200]}".removesuffix(": "))
    except (ValueError, RecursionError):  # running it will say so
        return names
    for node in _outside_functions(tree):
        if isinstance(node, ast.alias):
            names.imported.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.changed.add(re.split(r"\W", ast.unparse(node))[0])
    for order in dis.get_instructions(code):
        if order.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            names.read.add(order.argval)
            if order.argval not in names.bound:
                names.needed[order.argval] = None
        elif order.opname in ("STORE_NAME", "STORE_GLOBAL"):
            names.bound.add(order.argval)
    for inner in _inner(code):
        owner = inner.co_name if inner.co_name.isidentifier() else ""  # a lambda or a comprehension has no name
        names.inside.setdefault(owner, set()).update(_globals(inner, names.bound))
    return names


def _outside_functions(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            waiting += ast.iter_child_nodes(node)


def _globals(code: types.CodeType, bound: set[str]) -> set[str]:
    """Those that it reads. Those that it sets are added to `bound`."""
    orders = list(dis.get_instructions(code))
    bound.update(it.argval for it in orders if it.opname == "STORE_GLOBAL")
    own = {it.argval for it in orders if it.opname == "STORE_NAME"}  # of a class
    read = {it.argval for it in orders if it.opname in ("LOAD_NAME", "LOAD_GLOBAL")} - own
    return read.union(*(_globals(inner, bound) for inner in _inner(code)))


def _inner(code: types.CodeType) -> Iterator[types.CodeType]:
    return (it for it in code.co_consts if isinstance(it, types.CodeType))
