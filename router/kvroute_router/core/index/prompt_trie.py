"""Whole prompts credited to workers, counted so that each can be taken back on its own.

The index holds what workers have reported. This holds what the router itself has sent to them.
"""

from kvroute_protocols.blocks import ID_BYTES
from kvroute_router.core.index.chains import Spans, common_bytes, deepest_spans


class Path:
    """A node of the trie. The one where a prompt ends is its handle, and stays so through later splits."""

    __slots__ = ("children", "counts", "ending", "ids", "mask", "parent")

    def __init__(self, ids: bytes, parent: "Path | None") -> None:
        self.ids = ids
        self.parent = parent
        self.children: dict[bytes, Path] = {}
        self.counts: dict[int, int] = {}
        self.mask = 0
        # By row, the prompts that end with this node.
        self.ending: dict[int, int] = {}

    def chain(self) -> bytes:
        parts, node = [], self
        while node.parent is not None:
            parts.append(node.ids)
            node = node.parent
        return b"".join(reversed(parts))


class PromptTrie:
    """A radix tree of prompts' block ids, in which each node counts the prompts of each worker's row."""

    def __init__(self) -> None:
        self._root = Path(b"", None)
        # Distinct (row, block) pairs.
        self.num_entries = 0

    def add(self, row: int, ids: bytes) -> tuple[Path, int]:
        """Add a prompt. Return its handle, and how many of its blocks the row did not have yet."""
        node, position, added = self._root, 0, 0
        while position < len(ids):
            key = ids[position : position + ID_BYTES]
            child = node.children.get(key)
            if child is None:
                child = node.children[key] = Path(ids[position:], node)
            elif (length := common_bytes(child.ids, 0, ids, position)) < len(child.ids):
                child = node.children[key] = _split(child, length)
            node = child
            node.counts[row] = count = node.counts.get(row, 0) + 1
            if count == 1:
                node.mask |= 1 << row
                added += len(node.ids) // ID_BYTES
            position += len(node.ids)
        node.ending[row] = node.ending.get(row, 0) + 1
        self.num_entries += added
        return node, added

    def remove(self, row: int, node: Path) -> int:
        """Take back one `add`, and return how many blocks the row no longer has."""
        freed = 0
        if left := node.ending.pop(row) - 1:
            node.ending[row] = left
        while node.parent is not None:
            node.counts[row] -= 1
            if not node.counts[row]:
                del node.counts[row]
                node.mask ^= 1 << row
                freed += len(node.ids) // ID_BYTES
                if not node.mask:
                    del node.parent.children[node.ids[:ID_BYTES]]
            node = node.parent
        self.num_entries -= freed
        return freed

    def unshared_blocks(self, row: int, node: Path) -> int:
        """Return how many blocks `remove` would free."""
        blocks = 0
        while node.parent is not None and node.counts[row] == 1:
            blocks += len(node.ids) // ID_BYTES
            node = node.parent
        return blocks

    def descend(self, ids: bytes) -> tuple[Path, int]:
        """Return the node in which a prompt parts from all others, and the blocks shared up to there."""
        node, position = self._root, 0
        while child := node.children.get(ids[position : position + ID_BYTES]):
            node, length = child, common_bytes(child.ids, 0, ids, position)
            position += length
            if length < len(node.ids):
                break
        return node, position // ID_BYTES

    def match(self, ids: bytes) -> Spans:
        """Return how many leading blocks of a prompt each row has."""
        spans: Spans = []
        node, position = self._root, 0
        while child := node.children.get(ids[position : position + ID_BYTES]):
            if position and child.mask != node.mask:
                spans.append((node.mask ^ child.mask, position // ID_BYTES))
            node = child
            length = common_bytes(node.ids, 0, ids, position)
            position += length
            if length < len(node.ids):
                break
        if position:
            spans.append((node.mask, position // ID_BYTES))
        return spans

    def match_ends(self, ids: bytes) -> Spans:
        """Return, for each row, the blocks of its longest prompt that is wholly a prefix of this one."""
        found: Spans = []
        node, position = self._root, 0
        while (child := node.children.get(ids[position : position + ID_BYTES])) and ids.startswith(
            child.ids, position
        ):
            node, position = child, position + len(child.ids)
            found += [(1 << row, position // ID_BYTES) for row in node.ending]
        return deepest_spans(found)


def _split(lower: Path, at: int) -> Path:
    upper = Path(lower.ids[:at], lower.parent)
    upper.counts, upper.mask = lower.counts.copy(), lower.mask
    lower.ids, lower.parent = lower.ids[at:], upper
    upper.children[lower.ids[:ID_BYTES]] = lower
    return upper
