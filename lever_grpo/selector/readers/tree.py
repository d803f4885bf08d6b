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
    """One token of a `TokenTree`, with its keys and values once the model has computed them."""

    token: int
    parent: "Node | None"
    depth: int
    kv: Tensor | None = None  # [layers, key or value, heads, head_dim], once computed
    # None unless the next token is to be predicted here. Only such nodes go through the LM head.
    children: "dict[int, Node] | None" = field(default=None, repr=False)
    greedy_token: int = -1  # the likeliest next token, once predicted
    log_prob: float = 0.0  # of this token, if it is among its parent's `children`

    def extend(self, tokens: Iterable[int]) -> list["Node"]:
        """Return the nodes for `tokens` as a path below this node, adding any that are missing.

        The next token is predicted at each of them.
        """
        path, node = [], self
        for token in tokens:
            assert node.children is not None
            if token not in node.children:
                node.children[token] = Node(token, node, node.depth + 1, children={})
            node = node.children[token]
            path.append(node)
        return path

    def prune(self) -> None:
        """Detach all the descendants of this node, so that their memory is freed at once.

        Parents and children refer to each other, which would keep their keys and values alive until
        the garbage collector runs.
        """
        stack = [self]
        while stack:
            children = stack.pop().children or {}
            stack += children.values()
            children.clear()


class TokenTree:
    """A prefix tree of token sequences that a causal model computes, each shared token once.

    A forward pass is cut off when new tokens x attended tokens reaches `tokens_per_pass` squared.
    """

    def __init__(self, model: PreTrainedModel, tokens_per_pass: int) -> None:
        self.model = model
        self.tokens_per_pass = tokens_per_pass
        takes_cache = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if takes_cache else "past_key_values"  # the older name
        # Prompt nodes by (parent, token): those added since the last `release`, and before it.
        self._current: dict[tuple[Node | None, int], Node] = {}
        self._previous: dict[tuple[Node | None, int], Node] = {}

    def add_prompt(self, tokens: Sequence[int]) -> Node:
        """Add a prompt to the tree without computing it, and return the node of its last token.

        That node is always new. Those before it are shared with other prompts of the same prefix.
        """
        node = None
        for depth, token in enumerate(tokens[:-1]):
            key = (node, token)
            node = self._current.get(key) or self._previous.get(key) or Node(token, node, depth)
            self._current[key] = node
        return Node(tokens[-1], node, len(tokens) - 1, children={})

    def release(self) -> None:
        """Free all prompts except those added since the last release.

        When prompts arrive sorted, these hold every prefix that a later one can share.
        """
        self._previous, self._current = self._current, {}

    def compute(self, leaves: Iterable[Node]) -> None:
        """Run the model on the given nodes and their ancestors, skipping those already computed."""
        for computed, new in self._split_into_passes(leaves):
            self._forward(computed, new)

    def _split_into_passes(self, leaves: Iterable[Node]) -> Iterator[tuple[list[Node], list[Node]]]:
        """Yield, for each forward pass, the computed nodes to attend to and the new ones."""
        row: dict[Node, None] = {}  # an ordered set; parents come before their children
        new: list[Node] = []
        for leaf in leaves:
            path = _path_not_in(leaf, row)
            row.update(dict.fromkeys(path))
            new += [node for node in path if node.kv is None]
            # Attention costs new x row, so a few new tokens can afford a long row.
            if len(new) * len(row) >= self.tokens_per_pass**2:
                yield [node for node in row if node.kv is not None], new
                row, new = {}, []
        if new:
            yield [node for node in row if node.kv is not None], new

    @torch.no_grad()
    def _forward(self, computed: list[Node], new: list[Node]) -> None:
        """Run one forward pass over `new` nodes, and store their keys, values and predictions."""
        device = self.model.device
        predicting = [i for i, node in enumerate(new) if node.children is not None]
        cache = _build_cache(computed)
        visible = _ancestor_mask(computed + new)[len(computed) :].to(device)  # [new, all nodes]
        mask = torch.zeros_like(visible, dtype=self.model.dtype)
        mask.masked_fill_(~visible, torch.finfo(mask.dtype).min)
        logits = self.model(
            input_ids=torch.tensor([[node.token for node in new]], device=device),
            position_ids=torch.tensor([[node.depth for node in new]], device=device),
            attention_mask=mask[None, None],
            **{self._cache_argument: cache},
            use_cache=True,
            logits_to_keep=torch.tensor(predicting, dtype=torch.long, device=device),
        ).logits[0]  # [predicting, vocabulary]
        for node, kv in zip(new, _split_cache(cache, len(computed)), strict=True):
            node.kv = kv
        _store_predictions([new[i] for i in predicting], logits)


def _path_not_in(leaf: Node, row: dict[Node, None]) -> list[Node]:
    """Return `leaf` and those of its ancestors that are not in `row`, from the top down."""
    path: list[Node] = []
    node: Node | None = leaf
    while node is not None and node not in row:
        path.append(node)
        node = node.parent
    return path[::-1]


def _ancestor_mask(nodes: list[Node]) -> Tensor:
    """Return a mask, [nodes, nodes], True where the column is the row's node or its ancestor."""
    index = {node: i for i, node in enumerate(nodes)}
    visible = torch.eye(len(nodes), dtype=torch.bool).numpy()
    for i, node in enumerate(nodes):
        if node.parent is not None:
            visible[i] |= visible[index[node.parent]]
    return torch.from_numpy(visible)


def _build_cache(nodes: list[Node]) -> DynamicCache:
    """Return a KV cache that holds the keys and values of the computed `nodes`, in order."""
    cache = DynamicCache()
    kvs = [node.kv for node in nodes if node.kv is not None]
    if kvs:
        for layer, (keys, values) in enumerate(torch.stack(kvs, dim=3)):
            cache.update(keys[None], values[None], layer)  # [1, heads, tokens, head_dim]
    return cache


def _split_cache(cache: DynamicCache, start: int) -> tuple[Tensor, ...]:
    """Split a KV cache, from `start` on, into one [layers, 2, heads, head_dim] for each token."""
    tensors = [tensor[0, :, start:] for keys, values, *_ in cache for tensor in (keys, values)]
    return torch.stack(tensors).unflatten(0, (-1, 2)).unbind(dim=3)


def _store_predictions(nodes: list[Node], logits: Tensor) -> None:
    """Store each node's greedy next token and its children's log-probs, from the `logits`.

    `logits` is [nodes, vocabulary]. The rest of it is dropped, to save memory.
    """
    for node, token in zip(nodes, logits.argmax(-1).tolist(), strict=True):
        node.greedy_token = token
    edges = [(i, child) for i, node in enumerate(nodes) for child in (node.children or {}).values()]
    rows, tokens = [i for i, _ in edges], [child.token for _, child in edges]
    log_probs = logits.float().log_softmax(-1)[rows, tokens].tolist()
    for (_, child), log_prob in zip(edges, log_probs, strict=True):
        child.log_prob = log_prob
