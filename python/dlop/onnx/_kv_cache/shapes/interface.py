"""The graph's inputs: which is which, and how the cached model declares them."""

from dataclasses import dataclass

import onnx_ir as ir

from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._refusal import describe

PAST_LENGTH = "past_sequence_length"
ENCODER_LENGTH = "encoder_sequence_length"
TOTAL_LENGTH = "total_sequence_length"


@dataclass(frozen=True)
class Interface:
    tokens: ir.Value
    mask: ir.Value | None
    positions: ir.Value | None
    per_token: list[ir.Value]
    """`tokens`, and other inputs with an entry for each token, such as `token_type_ids`."""
    context: list[ir.Value]
    """Inputs that are the same at every step, such as an encoder's output."""
    context_masks: list[ir.Value]
    encoder_axes: dict[ir.Value, int]
    """For those of `context` that have one, the dynamic axis of the encoder's length."""

    @property
    def inputs(self) -> list[ir.Value]:
        return list(filter(None, (*self.per_token, self.mask, self.positions, *self.context)))

    @property
    def batch(self) -> int | ir.SymbolicDim:
        return declared(self.tokens)[0]

    @property
    def length(self) -> int | ir.SymbolicDim:
        return declared(self.tokens)[1]


def declared(value: ir.Value) -> list[int | ir.SymbolicDim]:
    return list(value.shape or ())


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

    context = _named_for_encoder(inputs)
    inputs = [value for value in inputs if value not in context]
    masks = [value for value in inputs if _is_mask(value)]
    inputs = [value for value in inputs if value not in masks]
    positions = _take(inputs, "position_ids", "pos")
    inputs.sort(key=_may_be_tokens, reverse=True)
    tokens = _take(inputs, "input_ids", "inputs_embeds", "")
    if tokens is None:
        raise refusal("the model has no input for tokens, such as 'input_ids'")
    embedded = tokens.dtype is not None and tokens.dtype.is_floating_point()
    if len(declared(tokens)) != 2 + embedded or not all(isinstance(d, int) for d in declared(tokens)[2:]):
        raise refusal(
            f"{reader(tokens)} must be integer tokens [batch, sequence] or embeddings "
            f"[batch, sequence, width]; got {tokens.dtype} {tokens.shape}"
        )
    mask = next((value for value in masks if not _has_length_of(value, context + inputs, tokens)), None)
    for value in filter(None, (mask, positions)):
        if len(declared(value)) != 2:
            raise refusal(f"{reader(value)} must have the shape [batch, sequence]; got {value.shape}")

    per_token = [tokens]
    for value in (value for value in inputs + masks if value is not mask):
        if value.name == "token_type_ids" or declared(value) == declared(tokens)[:2]:
            per_token.append(value)
        elif _is_named(declared(tokens)[1]) and declared(tokens)[1] in declared(value):
            raise refusal(
                f"{reader(value)} has the shape {value.shape}, with the length of {tokens.name!r}; "
                "if it is an encoder's output, call it 'encoder_hidden_states'"
            )
        else:
            context.append(value)
    context_masks = list(filter(_is_mask, context))
    return Interface(
        tokens, mask, positions, per_token, context, context_masks, _encoder_axes(context, tokens)
    )


def _may_be_tokens(value: ir.Value) -> bool:
    dims = declared(value)
    return len(dims) == 2 and not isinstance(dims[1], int) and value.name != "token_type_ids"


def _is_mask(value: ir.Value) -> bool:
    return "mask" in (value.name or "").lower()


def _is_named(dim: int | ir.SymbolicDim) -> bool:
    return isinstance(dim, ir.SymbolicDim) and dim.value is not None


def _named_for_encoder(inputs: list[ir.Value]) -> list[ir.Value]:
    """Beside `decoder_input_ids`, transformers' `input_ids` and `attention_mask` are the encoder's."""
    if any((value.name or "").startswith("decoder_input") for value in inputs):
        return [value for value in inputs if "decoder" not in (value.name or "")]
    return [value for value in inputs if "encoder" in (value.name or "").lower()]


def _has_length_of(mask: ir.Value, others: list[ir.Value], tokens: ir.Value) -> bool:
    length = declared(mask)[-1:]
    if length == declared(tokens)[1:2] or not all(isinstance(d, int) or _is_named(d) for d in length):
        return False
    return any(length == declared(value)[1:2] for value in others if len(declared(value)) > 2)


def _encoder_axes(context: list[ir.Value], tokens: ir.Value) -> dict[ir.Value, int]:
    """Every dynamic size must be the batch or the encoder's one length."""
    found: dict[ir.Value, int] = {}
    batch, first = declared(tokens)[0], None
    for value in context:
        dims = declared(value)
        axes = [axis for axis, dim in enumerate(dims) if axis and not isinstance(dim, int)]
        axes = [axis for axis in axes if not (_is_named(batch) and dims[axis] == batch)]
        if value.shape is None or len(axes) > 1:
            raise refusal(
                f"{reader(value)} may have a dynamic batch and one dynamic length, as an encoder's output "
                f"does; got the shape {value.shape}"
            )
        if not axes:
            continue
        found[value] = axes[0]
        if _is_mask(value):
            continue
        first = first or value
        length = declared(first)[found[first]]
        if value is not first and not (_is_named(length) and dims[axes[0]] == length):
            raise refusal(
                f"{reader(value)} must have the encoder's length, as in {first.name!r} {first.shape}; "
                f"got the shape {value.shape}"
            )
    return found
