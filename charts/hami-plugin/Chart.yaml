apiVersion: v2
name: hami-plugin
description: One device plugin and DRA driver for shared Ascend, Neuron, NVIDIA and AMD devices
version: 0.3.0
appVersion: 0.3.0
