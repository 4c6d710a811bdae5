import compileall
import sys

from benchmarks import offline, on_cluster, report
from tests.cluster.node import RealNode

known = [*offline.SECTIONS, *on_cluster.SECTIONS]
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"there is no section {min(unknown)}; choose from {', '.join(known)}")
compileall.compile_dir("hami_plugin", quiet=1)  # as in the image
print("| Measure | Result | Target | |\n|---|---|---|---|")
for name in sys.argv[1:] or known:
    if name in offline.SECTIONS:
        offline.SECTIONS[name]()
    else:
        node = RealNode()
        on_cluster.SECTIONS[name](node)
        node.reset()
sys.exit(f"Missed: {'; '.join(report.missed)}" if report.missed else 0)
