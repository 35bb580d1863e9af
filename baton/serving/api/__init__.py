"""The request and response formats of the HTTP generation routes, one module each."""
