"""Serves a job's tools, environment or agent to its rollout workers."""
