"""What interfaces.py times."""
