"""From the kubelet's nameless Allocate call to one container's own, checked share."""
