"""What every process needs: keys, addresses, RPC, limits, tasks, worker processes and the device."""
