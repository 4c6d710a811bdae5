apiVersion: v2
name: hami-plugin
description: One device plugin for shared Ascend, Neuron and NVIDIA devices under HAMi and Volcano
version: 0.1.0
appVersion: 0.1.0
