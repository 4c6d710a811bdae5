"""The two ways in which the kubelet asks for devices. A front end translates, and the node core decides."""
