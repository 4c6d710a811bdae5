"""The device plugin front end: the kubelet's lists and calls, and the annotations that schedulers read."""
