"""Routing, resume and failover. Balancers share nothing, so several can serve one fleet."""
