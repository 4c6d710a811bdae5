import os

from tests.cluster.chaos import POLL_SECONDS, Chaos


def test_chaos(node):
    lifetimes = int(os.environ.get("CHAOS_LIFETIMES", 80))
    chaos = Chaos(node, int(os.environ.get("CHAOS_SEED", 1)))
    chaos.run(lifetimes)
    _, early, _, late = quarters = chaos.growth()  # the first quarter is its warm-up
    print(f"\npods: {dict(chaos.outcomes)}, {chaos.replaced} under a used name\nfaults: {dict(chaos.faults)}")
    print(f"crashes of the kubelet: {chaos.crashes}")
    print(f"slowest to settle: {sorted(chaos.settling)[-3:]}\nlongest lock: {max(chaos.locks, default=0):.1f} s")
    print(f"MiB, threads and descriptors of the last daemon, by quarter of its life: {quarters}")
    assert chaos.violations == []
    assert "Traceback" not in (node.folder / "log").read_text()
    assert len(chaos.faults) == 12
    assert chaos.replaced > lifetimes / 10
    assert chaos.outcomes["served"] > chaos.outcomes.total() / 2
    if (
        "CHAOS_LIFETIMES" in os.environ
    ):  # times and sizes are judged in the long run, on a machine with nothing else to do
        assert max(chaos.locks) <= 15
        assert max(chaos.settling)[0] <= POLL_SECONDS + 5
        assert all(after <= before + slack for before, after, slack in zip(early, late, (3, 2, 2), strict=True))
