"""Running jobs on Ray. Nothing here knows what the jobs are."""
