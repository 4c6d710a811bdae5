"""The stored claims, on disks that fail and in folders that others write to."""

import shutil
from dataclasses import replace

import pytest

from hami_plugin.errors import StateError
from hami_plugin.frontends.dra.records import PreparedClaim, PreparedClaims
from tests.support.claims import GPUS
from tests.support.clocked import clocked

RECORD = PreparedClaim("uid-1", "default/p", GPUS, "nvidia", ("pod-1",), ())
UNWRITABLE = r"cannot write a CDI spec in .*; make it writable"


@pytest.fixture
def specs(tmp_path):
    return tmp_path / "cdi"


@pytest.fixture
def records(bench, specs):
    return PreparedClaims(bench("t4").state, specs)


@clocked
async def test_a_cdi_folder_that_cannot_be_written_is_named_by_every_writer_until_it_can(records, specs):
    specs.touch()
    with pytest.raises(StateError, match=UNWRITABLE):
        async with records.lock("nvidia"):
            pytest.fail("the lock was taken")
    with pytest.raises(StateError, match=UNWRITABLE):
        records.save(RECORD)
    with pytest.raises(StateError, match=UNWRITABLE):
        records.remove(RECORD.name)
    with pytest.raises(StateError, match=UNWRITABLE):
        records.mend("nvidia")
    specs.unlink()
    records.mend("nvidia")
    assert (records.spec_trouble, records.all()) == (None, [])


def test_releasing_a_claim_that_is_not_stored_is_no_trouble(records):
    records.remove(RECORD.name)
    assert records.state_trouble is None


def test_a_copy_of_a_spec_under_another_name_is_no_second_claim(records, specs):
    records.save(RECORD)
    (spec,) = specs.glob("*.json")
    shutil.copy(spec, spec.with_suffix(".backup.json"))
    assert records.all() == [RECORD]
    records.remove(RECORD.name)
    assert records.all() == []


def test_after_a_reboot_each_vendor_restores_only_the_specs_that_its_lock_covers(records, specs):
    records.save(RECORD)
    records.save(replace(RECORD, uid="uid-2", vendor="ascend"))
    shutil.rmtree(specs)
    records.mend("nvidia")
    assert [spec.read_bytes() for spec in specs.glob("*.json")] == [RECORD.spec()]
