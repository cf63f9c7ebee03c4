"""A batch that is too large to replay whole is replayed a few rows at a time."""

import pytest
import torch
from torch import nn

from lightning_safe.replay import step as replaying
from tests.support.models import Net, loader, only_finding, place_of, rows, with_value


class Hungry(Net):
    """Asks for so much memory that only 16 rows fit into a replay. The pages are never touched."""

    def __init__(self, term):
        super().__init__(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))
        self.term = term

    def training_step(self, batch, batch_idx):
        bytes(len(batch[0]) * replaying.MEMORY // 20)
        return self.loss(batch) + self.term(self(batch[0]), *batch).sum()


def finding_for(term, x=None, y=None):
    default_x, default_y = rows(64)
    data = loader(default_x if x is None else x, default_y if y is None else y, batch_size=32)
    return only_finding(Hungry(term), data, max_epochs=1)


def test_a_fault_in_every_row():
    finding = finding_for(lambda scores, x, y: (scores - 9).sqrt())  # in all rows
    assert place_of("in all rows") in finding and "2 of its 32 rows" in finding and "likely" in finding


def test_a_fault_in_one_row_that_looks_like_the_others():
    x = with_value(rows(64)[0], (50, 2), 0.125)
    finding = finding_for(lambda scores, x, y: scores / (x[:, 2:3] - 0.125), x)  # in one row
    assert place_of("in one row") in finding and "at step 1" in finding


def test_a_gradient_that_one_row_spoils():
    x = with_value(rows(64)[0], (50, 2), 0.125)
    finding = finding_for(lambda scores, x, y: (scores * (x[:, 2:3] - 0.125)).square().sqrt(), x)  # root of a square
    assert place_of("root of a square") in finding and "the gradient of sqrt" in finding


def test_a_nan_in_the_data_keeps_its_row_and_sample():
    finding = finding_for(lambda scores, x, y: scores * 0, with_value(rows(64)[0], (50, 2), torch.nan))
    assert "holds nan in row 18, first at [18, 2], which is sample 50" in finding


@pytest.mark.parametrize("pooled", [lambda scores, y: scores[y == 2].mean(), lambda _, y: (y == 2).sum().log()])
def test_what_fails_only_for_want_of_rows_is_not_blamed(pooled):
    def term(scores, x, y):
        healthy = pooled(scores, y)
        return healthy + scores / (x[:, 2:3] - 0.125)  # the real fault

    x = with_value(rows(64)[0], (50, 2), 0.125)
    y = torch.arange(64).remainder(16).eq(5) * 2
    assert place_of("the real fault") in finding_for(term, x, y)


def test_a_term_that_is_empty_in_the_whole_batch():
    finding = finding_for(lambda scores, x, y: scores * scores[y == 9].mean())  # no such label
    assert place_of("no such label") in finding
