"""Keeps generated requests that are valid from waiting or running long. Invalid values pass as they are."""

import schemathesis

# Each field's largest value here, and where its valid values end. A version that never comes is a 503 by design.
BOUNDS = {"min_version": (0, 2**63), "n": (2, 129), "max_tokens": (4, 8192), "max_completion_tokens": (4, 8192)}


@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body if isinstance(case.body, dict) else {}
    for fields in (body, body.get("sampling_params")):
        for name, (most, end) in BOUNDS.items() if isinstance(fields, dict) else ():
            if type(fields.get(name)) is int and most < fields[name] < end:
                fields[name] = most
