"""The identity graph. Each node is a clip with a list of links; clips that share a link are one person."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Sequence


def find_components(nodes: Iterable[Iterable[Hashable]]) -> list[int]:
    """Return, for each node, the lowest node index in its connected component (union-find)."""
    parents: list[int] = []
    first_nodes: dict[Hashable, int] = {}

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, links in enumerate(nodes):
        parents.append(index)
        root = index
        for link in links:
            other = first_nodes.setdefault(link, index)
            if other != index and (other := find_root(other)) != root:
                parents[max(root, other)] = min(root, other)
                root = min(root, other)
    return [find_root(index) for index in range(len(parents))]


def group_nodes(nodes: Iterable[Iterable[Hashable]]) -> list[list[int]]:
    """Return the node indices of each connected component."""
    groups: dict[int, list[int]] = {}
    for index, root in enumerate(find_components(nodes)):
        groups.setdefault(root, []).append(index)
    return list(groups.values())


def find_link_path(nodes: Sequence[Collection[str]], start: int, end: int) -> list[str]:
    """Return the links along a shortest path between two connected nodes."""
    by_link: dict[str, list[int]] = {}
    for index, links in enumerate(nodes):
        for link in links:
            by_link.setdefault(link, []).append(index)
    paths: dict[int, list[str]] = {start: []}
    queue = deque([start])
    while end not in paths:
        index = queue.popleft()
        for link in nodes[index]:
            for neighbor in by_link.pop(link, ()):
                if neighbor not in paths:
                    paths[neighbor] = [*paths[index], link]
                    queue.append(neighbor)
    return paths[end]
