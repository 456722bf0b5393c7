apiVersion: v2
name: veda
description: Governs the calls of AI agents in pods that are labelled veda-inject=true
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars and validating admission policies.
kubeVersion: ">=1.30.0-0"
