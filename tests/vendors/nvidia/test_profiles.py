"""The simulated machines with which an operator checks a config."""


def test_a_machine_of_mixed_models_has_each_cards_own_size_and_mig_support(bench):
    node = bench("mixed-models")
    cards = node.scan().devices
    assert [card.memory_mib for card in cards] == [81559, 23034, 40960, 32768]
    answer = node.machine.call("nvidia-smi", ["--query-gpu=compute_cap,mig.mode.current", "--format=csv,noheader"])
    assert answer.stdout.splitlines() == ["9.0, Disabled", "8.9, [N/A]", "8.0, Disabled", "7.0, [N/A]"]


def test_an_h100_offers_the_mig_profiles_of_its_size(bench):
    node = bench("h100", node={"nodeconfig": [{"name": "node-1", "operatingmode": "mig"}]})
    node.machine.call("nvidia-smi", ["-mig", "1"])
    names = {profile.name for profile in node.scan().devices[0].profiles}
    assert names >= {"1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb"}


def test_an_unknown_profile_lists_the_known_ones(cli):
    answer = cli("discover", "--simulate", "m6")
    assert answer.status != 0
    assert all(f" {name}," in answer.err for name in ("910b3", "trn1.32xlarge", "l4", "h100", "mixed-models"))
