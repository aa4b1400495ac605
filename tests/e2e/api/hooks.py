"""Keeps schemathesis on this machine, and lets it reach a real session."""

import os

import schemathesis

SAFE = {"repo": os.environ["REPO"], "dir": os.environ["DIR"], "image": "host"}


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body.update({key: safe for key, safe in SAFE.items() if isinstance(case.body.get(key), str)})
