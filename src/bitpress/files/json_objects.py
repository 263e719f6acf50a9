"""The JSON that comes with a model: its configuration, and its list of shards."""

import json
from typing import Any

MAX_DEPTH = 100  # so that whatever walks the result by recursion can


def parse_object(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} must hold a JSON object")
    nodes: list[Any] = [parsed]
    for _ in range(MAX_DEPTH):
        children = (x for node in nodes for x in (node.values() if isinstance(node, dict) else node))
        if not (nodes := [child for child in children if isinstance(child, dict | list)]):
            return parsed
    raise ValueError(f"{what} is more than {MAX_DEPTH} levels deep")


def weight_map(shard_list: dict[str, Any], what: str) -> dict[str, str]:
    places = shard_list.get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(shard, str) for shard in places.values())):
        raise ValueError(f"{what} has no weight_map from tensors to files")
    return places
