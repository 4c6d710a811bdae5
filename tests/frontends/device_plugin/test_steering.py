import pytest

from hami_plugin.frontends.device_plugin import steering
from hami_plugin.model.allocation import Share
from hami_plugin.model.devices import Shape, UnitKind
from tests.support.values import device, resource

SHARED = resource(device(0, 2), device(1, 2))
CORES = resource(*(device(i, 2) for i in range(3)), unit_kind=UnitKind.CORE, unit_format="{serial}", shape=Shape.RUN)


def units(of, ids):
    return [of.units_by_id[each] for each in ids.split()]


@pytest.mark.parametrize(
    ("of", "shares", "free", "required", "wanted"),
    [
        (SHARED, [Share("d1")], "d0-0 d1-0 d1-1", "", "d1-0"),
        (SHARED, [Share("d1"), Share("d0")], "d0-1 d1-1", "", "d1-1 d0-1"),
        (SHARED, [Share("d1"), Share("d1")], "d1-0 d1-1", "", "d1-0 d1-1"),
        (SHARED, [Share("d0"), Share("d1")], "d0-0 d1-0", "d0-1", "d0-1 d1-0"),
        (SHARED, [Share("d1")], "d0-0", "", ""),
        (CORES, [Share("d1", cores=2), Share("d2", cores=1)], "0 1 2 3 4 5", "", "3 4"),
    ],
)
def test_ids_follow_the_schedulers_devices(of, shares, free, required, wanted):
    assert steering.follow(of, shares, units(of, free), units(of, required)) == wanted.split()


@pytest.mark.parametrize(
    ("of", "free", "required", "size", "taken", "pack", "wanted"),
    [
        (SHARED, "d0-0 d0-1 d1-1", "", 1, [], True, "d1-1"),
        (SHARED, "d0-1 d1-0 d1-1", "", 1, [], False, "d1-0"),
        (SHARED, "d0-0 d0-1 d1-1", "", 2, [], True, "d0-0 d1-1"),
        (SHARED, "d0-0 d0-1", "", 2, [], True, ""),
        (SHARED, "d0-0 d1-0", "d1-1", 2, [], True, "d0-0 d1-1"),
        (SHARED, "d0-0 d1-0", "", 1, [("d0", 1)], True, "d1-0"),
        (CORES, "0 1 3 4 5", "", 1, [], True, "3"),
        (CORES, "1 2 4 5", "", 2, [], True, "4 5"),
        (CORES, "0 1 2 3", "", 2, [("d0", 0)], True, "2 3"),
        (CORES, "0 1 3", "2", 2, [], True, "2 3"),
        (CORES, "0 2 4", "", 2, [], True, ""),
    ],
)
def test_our_own_choice(of, free, required, size, taken, pack, wanted):
    assert steering.pick(of, units(of, free), units(of, required), size, taken, pack) == wanted.split()
