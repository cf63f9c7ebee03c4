"""What a kind is, and the tables that hold kinds."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_lightning as pl


@dataclass(frozen=True)
class Kind:
    """One way in which a program differs from the plain script.

    Attributes:
        piece: A function that changes the script, a subclass of its model, or a class of callback.
        exact: Whether a resume must be exact and silent. If not, it must be exact or say why not.
        weight: How often it is drawn, against the others in its table.
        traits: Words by which other kinds refer to it. Its name is one.
        needs: Traits that kinds from earlier tables must have.
        excludes: Traits with which the program would fail on stock, or be a mistake.
        inexact_with: Traits with which an exact kind need only be exact or say why not.
    """

    name: str
    piece: Callable
    exact: bool
    weight: float
    traits: frozenset[str]
    needs: frozenset[str]
    excludes: frozenset[str]
    inexact_with: frozenset[str]

    def apply(self, script):
        if not isinstance(self.piece, type):
            self.piece(script)
        elif issubclass(self.piece, pl.Callback):
            script.callbacks.append(self.piece())
        else:
            script.mixins.append(self.piece)


@dataclass
class Table:
    """Kinds of one sort. `draws` lists how many of them a program may get, each entry being equally likely."""

    draws: tuple[int, ...] = (1,)
    kinds: list[Kind] = field(default_factory=list)

    def kind(self, *, exact, weight=1.0, traits="", needs="", excludes="", inexact_with=""):
        """Adds the decorated piece under its own name, in lower case with hyphens. Spaces separate traits."""

        def add(piece):
            name = re.sub(r"_|(?<=[a-z])(?=[A-Z])", "-", piece.__name__).lower()
            words = (frozenset(text.split()) for text in (f"{name} {traits}", needs, excludes, inexact_with))
            self.kinds.append(Kind(name, piece, exact, weight, *words))
            return piece

        return add
