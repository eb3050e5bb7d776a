"""The processes that send a job's events to the trackers in its report_to."""
