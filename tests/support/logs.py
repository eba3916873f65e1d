"""Reads an acceptance log the plain way."""

import json


def read_log(path, kind=None):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [line for line in lines if kind in (None, line["type"])]


def columns(lines, *keys):
    return [tuple(line[key] for key in keys) for line in lines]
