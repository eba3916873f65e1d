apiVersion: v2
name: dspark
description: A pool of DSpark drafter sidecars, which engines find by one DNS name
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
