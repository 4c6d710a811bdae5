"""A pod network, for the few tests whose pods must not use the host's."""

_PLUGIN = """#!/bin/sh -e
cat >/dev/null
n=0
if [ "$CNI_COMMAND $CNI_IFNAME" = "ADD eth0" ]; then
  until n=$((n + 1)) && ip link add name pod$n type veth peer name eth0 netns "$CNI_NETNS" 2>/dev/null; do
    [ $n -lt 250 ]
  done
  ip link set pod$n up
  ip route add 10.99.2.$n dev pod$n
  nsenter --net="$CNI_NETNS" sh -ec "ip link set lo up; ip link set eth0 up; ip address add 10.99.2.$n dev eth0
    ip route add default via 10.99.0.1 dev eth0 onlink"
fi
printf '{"cniVersion": "0.3.1", "interfaces": [{"name": "eth0", "sandbox": "pod"}],
  "ips": [{"version": "4", "interface": 0, "address": "10.99.2.%d/32"}]}' $n
"""


def add_pod_network(node):
    """Installs a CNI plugin that links each pod to the node, under the name that the runtime's config has."""
    plugin = node.cluster_dir / "cni-plugins/loopback"
    plugin.write_text(_PLUGIN)
    plugin.chmod(0o755)
    node.cleanups.callback(plugin.unlink)
