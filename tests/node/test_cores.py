"""Which cores a share gets where the scheduler has only counted them."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from hami_plugin.node.cores import with_cores
from tests.support.values import allocation, claim, device, made, resource


def lowest_free(share, card, held, ending):
    return replace(share, slots=frozenset(sorted(set(range(card.offered_cores)) - held)[: share.cores]))


def booked(holder, booking):
    return replace(holder, shares=(replace(holder.shares[0], booking=booking),))


@pytest.mark.parametrize(("booking", "cores"), [("first", {1, 2}), ("second", {0, 3})])
def test_a_booking_keeps_the_cores_that_it_has_and_another_avoids_them(booking, cores):
    request = booked(claim(made("me"), cores=2, of=resource(device(offered_cores=8))), booking)
    holder = booked(allocation(made("other"), slots=[1, 2]), "first")
    assert with_cores(SimpleNamespace(choose_cores=lowest_free), request, [holder]).shares[0].slots == cores
