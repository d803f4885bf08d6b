"""Run a causal model over a tree of tokens, so that what sequences share is computed once.

A pass packs new tokens from many sequences into one row, with no padding. A mask lets each token
see its own ancestors alone, and its position is its depth.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None"
    depth: int
    state: Tensor | None = None  # [layers, key or value, heads, head_dim], once computed
    # Only a node that asks for a prediction has `children`; only those nodes go through the head.
    children: "dict[int, Node] | None" = field(default=None, repr=False)
    best_next: int = -1
    log_prob: float = 0.0  # of this token, if its parent asked for a prediction

    def extend(self, tokens: Iterable[int]) -> list["Node"]:
        """The path that spells `tokens` below this node, each step asking for a prediction."""
        path, node = [], self
        for token in tokens:
            assert node.children is not None
            if token not in node.children:
                node.children[token] = Node(token, node, node.depth + 1, children={})
            node = node.children[token]
            path.append(node)
        return path

    def prune(self) -> None:
        """Parents and children refer to each other, which would hold their states until a sweep."""
        below = [self]
        while below:
            children = below.pop().children or {}
            below += children.values()
            children.clear()


class TokenTree:
    def __init__(self, model: PreTrainedModel, pass_tokens: int) -> None:
        self.model = model
        self.pass_tokens = pass_tokens
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if takes_cache else "past_key_values"  # its older name
        self._current: dict[tuple[Node | None, int], Node] = {}
        self._previous: dict[tuple[Node | None, int], Node] = {}

    def add_prompt(self, tokens: Sequence[int]) -> Node:
        """Return a node of its own for the last token; those before it are shared."""
        node = None
        for depth, token in enumerate(tokens[:-1]):
            key = (node, token)
            node = self._current.get(key) or self._previous.get(key) or Node(token, node, depth)
            self._current[key] = node
        return Node(tokens[-1], node, len(tokens) - 1, children={})

    def release(self) -> None:
        """Free all but the prompts added since the last release.

        When prompts arrive sorted, these hold every prefix that a later one can share.
        """
        self._previous, self._current = self._current, {}

    def compute(self, leaves: Iterable[Node]) -> None:
        """Compute these nodes, and those of their ancestors that are still missing."""
        for known, new in self._passes(leaves):
            self._run(known, new)

    def _passes(self, leaves: Iterable[Node]) -> Iterator[tuple[list[Node], list[Node]]]:
        """Cut the work into passes: the computed nodes to attend to, and the nodes to compute."""
        row: dict[Node, None] = {}  # an ordered set; parents come before their children
        new: list[Node] = []
        for leaf in leaves:
            path = _path_outside(leaf, row)
            row.update(dict.fromkeys(path))
            new += [node for node in path if node.state is None]
            # Attention costs new x row, so a few new tokens can afford a long row.
            if len(new) * len(row) >= self.pass_tokens**2:
                yield [node for node in row if node.state is not None], new
                row, new = {}, []
        if new:
            yield [node for node in row if node.state is not None], new

    @torch.no_grad()
    def _run(self, known: list[Node], new: list[Node]) -> None:
        device = self.model.device
        asking = [i for i, node in enumerate(new) if node.children is not None]
        cache = _cache_of(known)
        visible = _ancestry(known + new)[len(known) :].to(device)  # [new, known + new]
        mask = torch.zeros_like(visible, dtype=self.model.dtype)
        mask.masked_fill_(~visible, torch.finfo(mask.dtype).min)
        logits = self.model(
            input_ids=torch.tensor([[node.token for node in new]], device=device),
            position_ids=torch.tensor([[node.depth for node in new]], device=device),
            attention_mask=mask[None, None],
            **{self._cache_argument: cache},
            use_cache=True,
            logits_to_keep=torch.tensor(asking, dtype=torch.long, device=device),
        ).logits[0]  # [asking, vocabulary]
        for node, state in zip(new, _states_of(cache, len(known)), strict=True):
            node.state = state
        _note_predictions([new[i] for i in asking], logits)


def _path_outside(leaf: Node, row: dict[Node, None]) -> list[Node]:
    path: list[Node] = []
    node: Node | None = leaf
    while node is not None and node not in row:
        path.append(node)
        node = node.parent
    return path[::-1]


def _ancestry(nodes: list[Node]) -> Tensor:
    """[node, node]: whether the column is the row's ancestor, or the row itself."""
    place = {node: i for i, node in enumerate(nodes)}
    visible = torch.eye(len(nodes), dtype=torch.bool).numpy()
    for i, node in enumerate(nodes):
        if node.parent is not None:
            visible[i] |= visible[place[node.parent]]
    return torch.from_numpy(visible)


def _cache_of(nodes: list[Node]) -> DynamicCache:
    cache = DynamicCache()
    states = [node.state for node in nodes if node.state is not None]
    if states:
        for layer, (keys, values) in enumerate(torch.stack(states, dim=3)):
            cache.update(keys[None], values[None], layer)  # [1, heads, tokens, head_dim]
    return cache


def _states_of(cache: DynamicCache, start: int) -> tuple[Tensor, ...]:
    halves = [half[0, :, start:] for keys, values, *_ in cache for half in (keys, values)]
    return torch.stack(halves).unflatten(0, (-1, 2)).unbind(dim=3)


def _note_predictions(nodes: list[Node], logits: Tensor) -> None:
    """Keep each node's best next token and its children's log-probs, not the whole vocabulary."""
    for node, token in zip(nodes, logits.argmax(-1).tolist(), strict=True):
        node.best_next = token
    edges = [(i, child) for i, node in enumerate(nodes) for child in (node.children or {}).values()]
    rows, tokens = [i for i, _ in edges], [child.token for _, child in edges]
    log_probs = logits.float().log_softmax(-1)[rows, tokens].tolist()
    for (_, child), log_prob in zip(edges, log_probs, strict=True):
        child.log_prob = log_prob
