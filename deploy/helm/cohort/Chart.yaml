apiVersion: v2
name: cohort
description: A GRPO training service, with learner ranks, rollout workers and reward servers
type: application
version: 0.3.0
appVersion: 0.3.0
# A learner's rank comes from its pod's index label.
kubeVersion: ">=1.28.0-0"
