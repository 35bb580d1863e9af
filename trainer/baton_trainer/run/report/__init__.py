"""`baton report`: a run folder as one HTML file."""
