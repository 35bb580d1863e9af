"""The run page, which `baton view` serves and `baton report` writes as one file. `static/` is the browser's side."""
