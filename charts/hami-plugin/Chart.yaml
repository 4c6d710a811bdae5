apiVersion: v2
name: hami-plugin
description: One device plugin for shared Ascend, Neuron and NVIDIA devices under HAMi and Volcano
version: 0.2.0
appVersion: 0.2.0
