"""The messages of proto/cohort/v1, written by tools/generate_python.py."""
