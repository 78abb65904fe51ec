"""The graph's inputs: which is which, and how the cached model declares them."""

from dataclasses import dataclass

import onnx_ir as ir

from dlop.onnx._kv_cache.refusal import describe, refusal

PAST_LENGTH = "past_sequence_length"
TOTAL_LENGTH = "total_sequence_length"


@dataclass(frozen=True)
class Interface:
    tokens: ir.Value
    mask: ir.Value | None
    positions: ir.Value | None
    per_token: list[ir.Value]
    """`tokens`, and other inputs with an entry for each token, such as `token_type_ids`."""
    fixed: list[ir.Value]
    """Inputs whose shapes never change."""

    @property
    def batch(self) -> int | ir.SymbolicDim:
        return declared(self.tokens)[0]

    @property
    def length(self) -> int | ir.SymbolicDim:
        return declared(self.tokens)[1]


def declared(value: ir.Value) -> list[int | ir.SymbolicDim]:
    return list(value.shape or ())


def cache_names(layer: int, part: str) -> tuple[str, str]:
    return f"past_key_values.{layer}.{part}", f"present.{layer}.{part}"


def reader(value: ir.Value) -> str:
    """Names an input together with a node that reads its values."""
    nodes = sorted(value.consumers(), key=lambda node: node.op_type == "Shape")
    return f"input {value.name!r}" + (f", read by {describe(nodes[0])}," if nodes else "")


def _is_cache(value: ir.Value) -> bool:
    joined = any(
        (use.node.op_type == "Concat" and len(declared(value)) > 3)
        or (use.node.op_type == "Attention" and use.idx in (4, 5))
        for use in value.uses()
    )
    return joined or (value.name or "").startswith("past")


def _take(inputs: list[ir.Value], *words: str) -> ir.Value | None:
    """Removes and returns the input whose name holds the earliest of `words`."""
    for word in words:
        for value in inputs:
            if word in (value.name or "").lower():
                inputs.remove(value)
                return value
    return None


def find_interface(graph: ir.Graph) -> Interface:
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    for value in inputs:
        if _is_cache(value):
            raise refusal(f"the model already has a cache: {reader(value)} holds past keys or values")

    mask = _take(inputs, "mask")
    positions = _take(inputs, "position_ids", "pos")
    tokens = _take(inputs, "input_ids", "inputs_embeds", "")
    if tokens is None:
        raise refusal("the model has no input for tokens, such as 'input_ids'")
    embedded = tokens.dtype is not None and tokens.dtype.is_floating_point()
    if len(declared(tokens)) != 2 + embedded or not all(isinstance(d, int) for d in declared(tokens)[2:]):
        raise refusal(
            f"{reader(tokens)} must be integer tokens [batch, sequence] or embeddings "
            f"[batch, sequence, width]; got {tokens.dtype} {tokens.shape}"
        )
    for value in filter(None, (mask, positions)):
        if len(declared(value)) != 2:
            raise refusal(f"{reader(value)} must have the shape [batch, sequence]; got {value.shape}")

    per_token = [tokens]
    for value in inputs:
        if value.name == "token_type_ids" or declared(value) == declared(tokens)[:2]:
            per_token.append(value)
        elif value.shape is None or not value.shape.is_static():
            raise refusal(
                f"{reader(value)} has the shape {value.shape}, which is neither fixed nor that of "
                f"{tokens.name!r}; only a decoder without cross-attention can take a cache"
            )
    return Interface(tokens, mask, positions, per_token, [v for v in inputs if v not in per_token])
