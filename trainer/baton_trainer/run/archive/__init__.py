"""A run's kept trajectories: a Parquet file for each step. Start reading at `schema`."""
