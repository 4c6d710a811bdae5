"""One bad claim, vendor or disk harms nothing else."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from hami_plugin.simulation.stage import wait_for
from tests.support.claims import GPUS, NEURONS
from tests.support.dra_scene import IMPATIENT, booked
from tests.support.stage import patched

CORE = booked("neurondevice0", cores=1)
CORES = "NEURON_RT_VISIBLE_CORES"


def broken_disk(flag, error):
    """A launcher under which the state directory takes no change while the file `flag` exists."""
    return patched(
        *IMPATIENT[1].splitlines()[:-2],
        "import errno, os, sys",
        "def refuse(event, given):",
        "    changes = event in ('os.remove', 'os.mkdir', 'os.rename') or event == 'open' and given[2] & os.O_CREAT",
        f"    if changes and '/state/' in str(given[0]) and os.path.exists('{flag}'):",
        f"        if event != 'os.remove' or {error == 'EROFS'}:",
        f"            raise OSError(errno.{error}, os.strerror(errno.{error}))",
        "sys.addaudithook(refuse)",
    )


@pytest.mark.parametrize("error", ["ENOSPC", "EROFS"])
def test_claims_begin_and_end_while_the_state_disk_is_full_or_read_only_and_an_event_tells(dra, error):
    node = dra("inf2.24xlarge", NEURONS)
    launcher = broken_disk(flag := node.folder / "broken", error)
    daemon = node.serve(launcher=launcher)
    node.served("a", CORE)
    flag.touch()
    assert node.served("b", CORE)[CORES] == "1"
    assert "--state-dir" in wait_for(lambda: node.events("StateNotSaved"), "the warning")[0]
    daemon.stop(kill=True)
    daemon = node.serve(launcher=launcher)
    assert "all 2 cores" in node.prepare("c", CORE).error
    assert node.call("Unprepare", "a").error == ""
    assert node.served("c")[CORES] == "0"
    flag.unlink()
    uids = sorted(node.api.objects["resourceclaims"][name]["metadata"]["uid"] for name in "bc")
    stored = node.folder / "state/claims"
    wait_for(lambda: sorted(file.name.partition("_")[0] for file in stored.iterdir()) == uids, "the files to catch up")
    wait_for(lambda: "StateNotSaved" not in daemon.get("/metrics")[1], "the problem to end")


def test_a_cdi_folder_that_cannot_be_written_refuses_claims_and_makes_the_daemon_unready(dra):
    node = dra("inf2.24xlarge", NEURONS)
    node.specs.parent.mkdir(parents=True)
    daemon = node.serve()
    shutil.rmtree(node.specs, ignore_errors=True)
    node.specs.symlink_to("/dev/null")
    assert "cannot write a CDI spec" in node.prepare("p", CORE).error
    wait_for(lambda: "cannot write a CDI spec" in daemon.get("/readyz")[1] and node.events("NodeNotPrepared"))
    node.specs.unlink()
    daemon.wait_until_ready()
    assert node.served("p")[CORES] == "0"


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: text.replace("containerEdits", "nothing")])
def test_a_damaged_spec_is_restored(dra, damage):
    node = dra("inf2.24xlarge", NEURONS)
    node.serve()
    node.served("p", CORE)
    (spec,) = node.specs.glob("hami-plugin*")
    whole = spec.read_text()
    spec.write_text(damage(whole))
    wait_for(lambda: spec.read_text() == whole, "the spec")


@pytest.mark.parametrize("lingers", [False, True])
def test_the_record_of_a_deleted_claim_holds_only_what_its_own_containers_may_still_use(dra, lingers):
    node = dra("inf2.24xlarge", NEURONS)
    node.serve("--poll-interval=600")
    node.served("p", CORE)
    old_pod = node.kubelet.folder / "pods" / node.api.objects["pods"]["p"]["metadata"]["uid"]
    node.api.intercept = lambda method, path, token: 503 if "resourceclaims" in path else None
    for kind in ("pods", "resourceclaims"):
        node.api.put(kind, node.api.objects[kind]["p"], "DELETED")
    if not lingers:
        old_pod.rmdir()
    node.book("p", CORE)
    node.api.intercept = lambda method, path, token: None
    assert node.served("p")[CORES] == ("1" if lingers else "0")


def test_a_vendor_whose_tool_hangs_delays_no_other_vendors_claims(dra):
    node = dra("t4+inf2.24xlarge", GPUS)
    node.serve("--poll-interval=600")
    node.book("gpu", booked("hami-gpu-0"))
    node.machine.set_mood("nvidia-ctk", "hang")
    next(node.specs.glob("k8s.device-plugin*")).unlink()
    threads = ThreadPoolExecutor()
    stuck = threads.submit(node.prepare, "gpu")
    wait_for(lambda: any(path.endswith("resourceclaims/gpu") for _, path in node.api.requests), "the GPU's prepare")
    node.driver = NEURONS
    assert (node.served("core", CORE)[CORES], stuck.done()) == ("0", False)
    threads.shutdown(wait=False)
