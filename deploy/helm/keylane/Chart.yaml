apiVersion: v2
name: keylane
description: A keyed, ordered work-queue server
type: application
version: 0.2.0
appVersion: "0.2.0"
# The first version whose preStop hook can sleep.
kubeVersion: ">=1.30.0-0"
