"""The integer expressions that plans and rules are written in.

The syntax is a small part of Python's. An expression is data: it is interpreted here, never run.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache

Expr = str
Values = Mapping[str, int]
_Evaluator = Callable[[Values], int]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def ceil_log2(a: int) -> int:
    return (a - 1).bit_length()


def ceil_pow2(a: int) -> int:
    return 1 << ceil_log2(a)


_FUNCTIONS: dict[str, Callable[..., int]] = {
    function.__name__: function for function in (min, max, ceil_div, round_up, ceil_log2, ceil_pow2)
}
# Each in Python and in C++.
_OPERATORS: dict[type, tuple[Callable[[int, int], int], str]] = {
    ast.Add: (operator.add, "({} + {})"),
    ast.Sub: (operator.sub, "({} - {})"),
    ast.Mult: (operator.mul, "({} * {})"),
    ast.FloorDiv: (operator.floordiv, "floor_div({}, {})"),
    ast.Mod: (operator.mod, "modulo({}, {})"),
    ast.LShift: (operator.lshift, "(Int({}) << {})"),
    ast.BitOr: (operator.or_, "({} | {})"),
    ast.Eq: (operator.eq, "({} == {})"),
    ast.NotEq: (operator.ne, "({} != {})"),
    ast.Lt: (operator.lt, "({} < {})"),
    ast.LtE: (operator.le, "({} <= {})"),
    ast.Gt: (operator.gt, "({} > {})"),
    ast.GtE: (operator.ge, "({} >= {})"),
}


def evaluate(expression: Expr, values: Values) -> int:
    return _parse(expression)(values)


@cache
def _parse(expression: Expr) -> _Evaluator:
    return _build(ast.parse(expression, mode="eval").body)


def _build(node: ast.expr) -> _Evaluator:
    match node:
        case ast.Constant(int(number)):
            return lambda _: number
        case ast.Name() | ast.Attribute(ast.Name()):
            return operator.itemgetter(ast.unparse(node))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            apply, first, second = _OPERATORS[type(op)][0], _build(left), _build(right)
            return lambda values: apply(first(values), second(values))
        case ast.BoolOp(connective, operands):
            combine, terms = all if isinstance(connective, ast.And) else any, [_build(term) for term in operands]
            return lambda values: combine(term(values) for term in terms)
        case ast.IfExp(test, body, orelse):
            condition, then, otherwise = _build(test), _build(body), _build(orelse)
            return lambda values: then(values) if condition(values) else otherwise(values)
        case ast.Call(ast.Name(name), args, []) if name in _FUNCTIONS:
            function, arguments = _FUNCTIONS[name], [_build(arg) for arg in args]
            return lambda values: function(*[argument(values) for argument in arguments])
    raise ValueError(f"{ast.unparse(node)!r} is not allowed in a plan's expression")


def to_cpp(expression: Expr, spell: Callable[[str], str]) -> str:
    """The same expression for templates/c/values.hpp. `spell` gives each name's spelling there."""
    _parse(expression)

    def text(node: ast.expr) -> str:
        match node:
            case ast.Name() | ast.Attribute():
                return spell(ast.unparse(node))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)][1].format(text(left), text(right))
            case ast.BoolOp(connective, operands):
                return f"({(' && ' if isinstance(connective, ast.And) else ' || ').join(map(text, operands))})"
            case ast.IfExp(test, body, orelse):
                return f"({text(test)} ? {text(body)} : {text(orelse)})"
            case ast.Call(function, arguments):
                return f"{ast.unparse(function)}({', '.join(map(text, arguments))})"
        return ast.unparse(node)

    return text(ast.parse(expression, mode="eval").body)
