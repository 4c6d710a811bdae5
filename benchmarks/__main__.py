import compileall
import sys

from benchmarks import claims, offline, on_cluster, repair, report, under_load
from tests.cluster.node import RealNode

with_a_node = on_cluster.SECTIONS | under_load.SECTIONS | claims.SECTIONS | repair.SECTIONS
known = [*offline.SECTIONS, *with_a_node]
chosen = [argument for argument in sys.argv[1:] if argument != "--small"]
if unknown := set(chosen) - set(known):
    sys.exit(f"there is no section {min(unknown)}; choose from {', '.join(known)}")
compileall.compile_dir("hami_plugin", quiet=1)  # as in the image
print("| Measure | Result | Target | |\n|---|---|---|---|")
for name in chosen or known:
    if name in offline.SECTIONS:
        offline.SECTIONS[name]()
    else:
        node = RealNode()
        with_a_node[name](node)
        node.reset()
sys.exit(f"Missed: {'; '.join(report.missed)}" if report.missed else 0)
