"""Draws a program from a seed."""

import random
from dataclasses import dataclass

from tests.generated.kinds import KINDS, TABLES

# Left to chance, few programs would have only exact kinds, and those get the strictest check.
SHARE_OF_EXACT_KINDS_ONLY = 0.3


@dataclass(frozen=True)
class Program:
    """The names of some kinds, and how far into the run it is interrupted, from 0 to 1."""

    names: tuple[str, ...]
    moment: float
    seed: int = 0

    @property
    def kinds(self):
        return [KINDS[name] for name in self.names]

    @property
    def traits(self):
        return traits_of(self.kinds)

    @property
    def must_be_exact(self):
        return all(kind.exact and not kind.inexact_with & self.traits for kind in self.kinds)

    def __str__(self):
        return f"seed {self.seed}: {', '.join(self.names)}"


def traits_of(kinds):
    return {trait for kind in kinds for trait in kind.traits}


def fits(kind, chosen):
    traits = traits_of(chosen)
    excluded = kind.excludes & traits or any(other.excludes & kind.traits for other in chosen)
    return kind not in chosen and kind.needs <= traits and not excluded


def generate(seed, tables=TABLES):
    draw = random.Random(seed)
    exact_only = draw.random() < SHARE_OF_EXACT_KINDS_ONLY
    chosen = []
    for table in tables:
        for _ in range(draw.choice(table.draws)):
            if options := [kind for kind in table.kinds if fits(kind, chosen) and (kind.exact or not exact_only)]:
                chosen += draw.choices(options, [kind.weight for kind in options])
    return Program(tuple(kind.name for kind in chosen), draw.random(), seed)
