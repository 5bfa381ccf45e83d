"""Arithmetic, read from a syntax tree. Nothing is executed."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

from llm.errors import UserError, require

MOST_CHARACTERS, MOST_BITS = 1000, 4096
CONSTANTS = {"pi": math.pi, "e": math.e}
FUNCTIONS: dict[str, Callable[..., Any]] = {"abs": abs, "min": min, "max": max, "round": round}
FUNCTIONS |= {n: getattr(math, n) for n in "sqrt exp log log10 sin cos tan floor ceil".split()}  # noqa: SIM905
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def calculator(expression: str) -> int | float:
    """Work out an arithmetic expression, such as (2 + 3) * sqrt(16) / 2^3."""
    require(len(expression) <= MOST_CHARACTERS, f"it is over {MOST_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except (SyntaxError, ArithmeticError, ValueError, TypeError, RecursionError) as error:
        raise UserError(str(error)) from None
    return float(f"{value:.15g}") if isinstance(value, float) else value  # So 0.1 + 0.2 is 0.3.


def _value(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            result: Any = value
        case ast.Name(name) if name in CONSTANTS:
            result = CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            result = OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            a, b = _value(left), _value(right)
            bits = b * math.log2(abs(a) or 1) if isinstance(op, ast.Pow) else 0
            require(bits <= MOST_BITS, "the number is too large")
            result = OPERATORS[type(op)](a, b)
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            values = list(map(_value, arguments))
            require(name != "round" or all(abs(n) < 400 for n in values[1:]), "too many digits")
            result = FUNCTIONS[name](*values)
        case _:
            raise UserError(f"{ast.unparse(node)} is not arithmetic")
    require(not isinstance(result, complex), "the result is not a real number")
    small = result.bit_length() <= MOST_BITS if isinstance(result, int) else math.isfinite(result)
    require(small, "the number is too large")
    return result
