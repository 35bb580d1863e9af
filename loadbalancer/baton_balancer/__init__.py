"""Routes requests to replicas and resumes interrupted ones. Balancers share nothing, so a fleet can have several."""
