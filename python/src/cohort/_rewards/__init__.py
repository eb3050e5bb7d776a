"""The parts of cohort.reward_server."""
