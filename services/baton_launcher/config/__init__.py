"""Reading a run's config from YAML and from `key.path=value` arguments."""
