"""What a run writes and shows: checkpoints, records, trackers, the console, the report and exports."""
