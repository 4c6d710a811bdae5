"""CEL selectors give Kubernetes' result, or say that they were not evaluated."""

import subprocess
import sys

import pytest

from hami_plugin.diagnostics.dra import selectors
from hami_plugin.diagnostics.dra.devices import Capacity, Device
from hami_plugin.diagnostics.dra.selectors import MissingKey, NotEvaluated, Selector

OWN = "device.attributes['d.io']"
MEMORY = "device.capacity['d.io'].memory"


def card(index=3, **more):
    attributes = {
        "model": {"string": "Tesla T4"},
        "index": {"int": index},
        "driver": {"version": "550.54.15"},
        "other.io/fast": {"bool": True},
    }
    return Device("d.io", f"card-{index}", attributes | more, {"memory": Capacity(16 << 30, 0)}, shareable=True)


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ("device.driver == 'd.io' && device.allowMultipleAllocations", True),
        (f"{OWN}.model.lowerAscii().matches('^tesla')", True),
        (f"{OWN}['index'] in [1, 2]", False),
        ('device.attributes["other.io"].fast', True),
        (f"{MEMORY}.compareTo(quantity('16Gi')) >= 0", True),
        (f"{MEMORY}.isGreaterThan(quantity('17.5G'))", False),
        (f"{MEMORY} == quantity('16384Mi')", True),
        (f"{MEMORY}.sub(quantity('1Gi')).asInteger() == 15 * 1024 * 1024 * 1024", True),
        (f"{OWN}.driver.isLessThan(semver('550.127.0'))", True),
        (f"{OWN}.driver.major() == 535", False),
        ("'type' in device.attributes['absent.io']", False),
        ("has(device.attributes['absent.io'].type)", False),
        ("'absent.io' in device.attributes && device.attributes['absent.io'].type == 'gpu'", False),
        (f"{OWN}.absent == 1 || true", True),
        (f"['T4', 'L4'].exists(name, {OWN}.model.endsWith(name))", True),
        (f"size({OWN}) == 3", True),
        (f'"{OWN}".startsWith("device")', True),
    ],
)
def test_a_selector_gives_the_result_that_kubernetes_defines(expression, selected):
    assert Selector(expression).matches(card()) is selected


@pytest.mark.parametrize("expression", [f"{OWN}.absent == 1", "device.attributes['absent.io'].absent == 1"])
def test_a_missing_attribute_is_an_error_and_no_mismatch(expression):
    with pytest.raises(MissingKey, match="absent"):
        Selector(expression).matches(card())


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("", "syntax"),
        ("(" * 2000 + "true" + ")" * 2000, "syntax"),
        (f"{OWN}.?index.orValue(0) == 3", "syntax"),
        (f"cel.bind(own, {OWN}, own.index == 3)", r"bind\(\)"),
        (f"{MEMORY}.isGreaterThan(quantity('0.5'))", "no result"),
        (f"{MEMORY}.isGreaterThan(quantity('1e999999999'))", "no result"),
        (f"{OWN}.driver.isLessThan(semver('1.0.0-rc1'))", "no result"),
        (f"{OWN}.index", "no result"),
        ("device.attributes['absent' + '.io'].size() == 0", "no result"),
        ("true || " * 2000 + "true", "longer"),
        ("['a']" + ".map(a, a + a)" * 20 + ".size() == 1", "too long"),
        ("['a']" + ".map// a comment\n(a, a + a)" * 20 + ".size() == 1", "too long"),
        (f"[{'1,' * 600}1].all(a, a == 1)", "too long"),
        ("['a'].all(a, a.matches('a'))", "too long"),
        (" && ".join(["'a'.matches('a')"] * 5), "too long"),
    ],
)
def test_what_is_unknown_or_could_be_costly_is_not_evaluated(expression, why):
    with pytest.raises(NotEvaluated, match=why):
        Selector(expression).matches(card())


def test_a_selector_that_proves_slow_is_given_up(monkeypatch):
    monkeypatch.setattr(selectors, "MOST_SECONDS", -1)
    selector = Selector(f"{OWN}.index == 3")
    assert selector.matches(card())
    with pytest.raises(NotEvaluated, match="takes too long"):
        selector.matches(card(4))


@pytest.mark.parametrize(
    "expression", [f"{OWN}.index == 3", f"{OWN}['ind' + 'ex'] == 3", f"size({OWN}) == 3", f"!('new' in {OWN})"]
)
def test_devices_share_a_result_only_where_they_agree_in_what_is_read(expression):
    selector = Selector(expression)
    assert [selector.matches(device) for device in (card(), card(4, new={"int": 1}))] == [True, False]


def test_the_daemon_does_not_load_the_library():
    check = "import sys, hami_plugin.cli.run; sys.exit('cel' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
