"""Index arithmetic as polynomials in the loop counters and sizes, which shows how a loop walks through memory."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import reduce

from lowcast.extensions.plugins.generate.loops import ZERO, Expr, View, constant, element, expr

Polynomial = dict[tuple[Expr, ...], int]
"""The coefficient of each product of atoms. An atom is a variable, or anything else that is no sum or product."""

_USUAL_SIZE = 64


def polynomial(index: Expr) -> Polynomial:
    terms = Counter[tuple[Expr, ...]]()
    if index.kind == "constant":
        terms[()] = index.value
    elif index.kind in ("Add", "Sub") and index.dtype == "int64":
        terms.update(polynomial(index.args[0]))
        (terms.update if index.kind == "Add" else terms.subtract)(polynomial(index.args[1]))
    elif index.kind == "Mul" and index.dtype == "int64":
        for left_atoms, left in polynomial(index.args[0]).items():
            for right_atoms, right in polynomial(index.args[1]).items():
                terms[tuple(sorted(left_atoms + right_atoms, key=_sort_key))] += left * right
    else:
        terms[(index,)] = 1
    return {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}


def from_polynomial(terms: Polynomial) -> Expr:
    """Equal polynomials give the same expression."""
    products = []
    for atoms in sorted(terms, key=lambda atoms: (not atoms, [_sort_key(atom) for atom in atoms])):
        factors = atoms if atoms and terms[atoms] == 1 else (*atoms, constant(terms[atoms]))
        products.append(reduce(times, factors))
    return reduce(plus, products) if products else ZERO


def normal_form(index: Expr) -> Expr:
    return from_polynomial(polynomial(index))


def plus(a: Expr, b: Expr) -> Expr:
    return expr("Add", "int64", a, b)


def times(a: Expr, b: Expr) -> Expr:
    return expr("Mul", "int64", a, b)


def product(sizes: Iterable[Expr]) -> Expr:
    return normal_form(reduce(times, sizes, constant(1)))


def offset(access: Expr) -> Expr:
    """The position of an element in its buffer."""
    position = ZERO
    for index, size in zip(access.args, access.value.shape, strict=True):
        position = plus(times(position, size), index)
    return normal_form(position)


def flattened(access: Expr) -> Expr:
    """The same element, in a view of one axis."""
    return element(View(access.buffer, (product(access.value.shape),)), [offset(access)])


def stride(access: Expr, counter: Expr) -> Expr | None:
    """How many elements an access moves when a counter goes up by 1, or None if that is not always the same."""
    terms: Polynomial = {}
    for atoms, coefficient in polynomial(offset(access)).items():
        others = tuple(atom for atom in atoms if atom is not counter)
        if len(atoms) - len(others) > 1 or any(counter in atom.variables for atom in others):
            return None
        if counter in atoms:
            terms[others] = coefficient
    return from_polynomial(terms)


def is_multiple(size: Expr, factor: int) -> bool:
    return all(coefficient % factor == 0 for coefficient in polynomial(size).values())


def divided(size: Expr, factor: int) -> Expr:
    """The quotient, rounded up."""
    if size.kind == "constant":
        return constant(-(-size.value // factor))
    if is_multiple(size, factor):
        return from_polynomial({atoms: coefficient // factor for atoms, coefficient in polynomial(size).items()})
    return expr("FloorDiv", "int64", plus(size, constant(factor - 1)), constant(factor))


def estimate(sizes: Iterable[Expr]) -> int:
    """The product of some sizes, with a guess for each part that is known only at run time."""

    def of_one(size: Expr) -> int:
        total = sum(coefficient * _USUAL_SIZE ** len(atoms) for atoms, coefficient in polynomial(size).items())
        return max(total, 1)

    return math.prod(map(of_one, sizes))


def _sort_key(atom: Expr) -> str:
    value = atom.buffer.name if atom.kind == "element" else atom.value
    return f"{atom.kind} {atom.dtype} {value}({', '.join(map(_sort_key, atom.args))})"
