"""From a captured snapshot to a committed version. Start reading at `publisher`, then `pipeline`."""
