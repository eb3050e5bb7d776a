"""TRL's trainers, as a layer that writes a job and runs `cohort train` on it."""
