"""A compiler pass that gives float16 collectives a dtype that XLA can pass to MPI.

XLA has no MPI type for float16, to which it also widens float8. The pass makes an all-gather move
the same bits as uint16, and makes an all-reduce or a reduce-scatter work in float32.

XLA runs the pass after partitioning, so the pass also sees the collectives that XLA inserts. By
then XLA has also assigned layouts and fused the program, so each new instruction keeps the layout
of its operand, and each conversion is a fusion of its own.
"""

import itertools
from collections.abc import Iterator

from .._jax.distributed import PASSES_KEEP_DONATION
from .protobuf import Message, Value, serialize

# These are values of XLA's PrimitiveType.
_U16, _F16, _F32 = 7, 10, 11
# The dtype that replaces float16 in each collective.
_CARRIERS = {b"all-gather": _U16, b"all-reduce": _F32, b"reduce-scatter": _F32}


# The following classes name the field numbers of XLA's messages, which are stable because XLA
# stores programs in this format.
class _Module:
    COMPUTATIONS, INPUT_OUTPUT_ALIAS = 3, 8


class _Computation:
    NAME, INSTRUCTIONS, ID, ROOT_ID = 1, 2, 5, 6


class _Instruction:
    NAME, OPCODE, SHAPE, FUSION_KIND, TUPLE_INDEX = 1, 2, 3, 11, 13
    ID, OPERAND_IDS, CALLED_COMPUTATION_IDS = 35, 36, 38


class _Shape:
    ELEMENT_TYPE, TUPLE_SHAPES = 2, 4


def _is_float16(shape: bytes) -> bool:
    return Message(shape).number(_Shape.ELEMENT_TYPE) == _F16


def _carried_as(carrier: int, shape: bytes) -> bytes:
    """Returns an array's or a tuple's shape with ``carrier`` in place of float16."""
    message = Message(shape)
    if parts := message.strings(_Shape.TUPLE_SHAPES):
        return message.replace({_Shape.TUPLE_SHAPES: [_carried_as(carrier, s) for s in parts]})
    return message.replace({_Shape.ELEMENT_TYPE: carrier}) if _is_float16(shape) else shape


def _operation(opcode: bytes, shape: bytes, operands: list[int]) -> dict[int, Value]:
    return {
        _Instruction.OPCODE: opcode,
        _Instruction.SHAPE: shape,
        _Instruction.OPERAND_IDS: operands,
    }


class _Builder:
    """Collects the instructions of one computation, and numbers the new ones from ``first_id``."""

    def __init__(self, first_id: int) -> None:
        self.instructions: list[bytes] = []
        self._ids = itertools.count(first_id)

    def add(self, fields: dict[int, Value], template: bytes = b"") -> int:
        """Appends an instruction that has these fields and otherwise those of ``template``.

        Returns the instruction's id.
        """
        new_id = next(self._ids)
        identity: dict[int, Value] = {
            _Instruction.ID: new_id,
            _Instruction.NAME: b"mpijax_float16.%d" % new_id,
        }
        self.instructions.append(Message(template).replace(identity | fields))
        return new_id


class _Rewriter:
    """Rewrites the computations of one module, and collects the fusions that they now call."""

    def __init__(self, computation_ids: Iterator[int]) -> None:
        self.fusions: list[bytes] = []
        self._computation_ids = computation_ids

    def rewrite(self, computation: Message) -> bytes:
        """Returns the serialized computation without float16 collectives."""
        if not any(opcode in computation.data for opcode in _CARRIERS):
            return computation.data
        instructions = [Message(data) for data in computation.strings(_Computation.INSTRUCTIONS)]
        shapes = {i.number(_Instruction.ID): i.string(_Instruction.SHAPE) for i in instructions}
        builder = _Builder(max(shapes) + 1)
        for instruction in instructions:
            carrier = _CARRIERS.get(instruction.string(_Instruction.OPCODE))
            operands = instruction.numbers(_Instruction.OPERAND_IDS)
            if carrier and any(_is_float16(shapes[operand]) for operand in operands):
                self._replace(builder, instruction, carrier, shapes)
            else:
                builder.instructions.append(instruction.data)
        if len(builder.instructions) == len(instructions):
            return computation.data
        return computation.replace({_Computation.INSTRUCTIONS: builder.instructions})

    def _replace(
        self, builder: _Builder, collective: Message, carrier: int, shapes: dict[int, bytes]
    ) -> None:
        """Adds the collective in the dtype ``carrier``, between casts from and to float16."""
        operands = collective.numbers(_Instruction.OPERAND_IDS)
        for i, operand in enumerate(operands):
            if _is_float16(shape := shapes[operand]):
                cast = self._cast(operand, shape, _carried_as(carrier, shape), carrier)
                operands[i] = builder.add(cast)

        # A reduction keeps its float16 reducer, from which XLA only takes the kind of operator.
        shape = collective.string(_Instruction.SHAPE)
        carried = _carried_as(carrier, shape)
        result = builder.add(
            {_Instruction.SHAPE: carried, _Instruction.OPERAND_IDS: operands}, collective.data
        )

        # XLA combines independent collectives into one that returns a tuple.
        if parts := Message(shape).strings(_Shape.TUPLE_SHAPES):
            elements = []
            for index, part in enumerate(parts):
                carried = _carried_as(carrier, part)
                select = _operation(b"get-tuple-element", carried, [result])
                element = builder.add(select | {_Instruction.TUPLE_INDEX: index})
                if _is_float16(part):
                    element = builder.add(self._cast(element, carried, part, carrier))
                elements.append(element)
            last = _operation(b"tuple", shape, elements)
        else:
            last = self._cast(result, carried, shape, carrier)
        # The last instruction takes over the collective's id, and with it all its dependents.
        builder.add(last | {_Instruction.ID: collective.number(_Instruction.ID)})

    def _cast(self, operand: int, source: bytes, target: bytes, carrier: int) -> dict[int, Value]:
        """Returns the fields of an instruction that casts between float16 and ``carrier``."""
        if carrier == _U16:
            return _operation(b"bitcast", target, [operand])
        fusion_id = next(self._computation_ids)
        body = _Builder(fusion_id << 32)  # An instruction's id starts with that of its computation.
        parameter = body.add(_operation(b"parameter", source, []))
        root = body.add(_operation(b"convert", target, [parameter]))
        fusion: dict[int, Value] = {
            _Computation.NAME: b"mpijax_convert.%d" % fusion_id,
            _Computation.INSTRUCTIONS: body.instructions,
            _Computation.ID: fusion_id,
            _Computation.ROOT_ID: root,
        }
        self.fusions.append(serialize(fusion))
        return _operation(b"fusion", target, [operand]) | {
            _Instruction.FUSION_KIND: b"kLoop",
            _Instruction.CALLED_COMPUTATION_IDS: fusion_id,
        }


def replace_in_collectives(serialized: bytes) -> bytes | None:
    """Returns an ``HloModuleProto`` without float16 collectives, or None to leave it as it is."""
    if not any(opcode in serialized for opcode in _CARRIERS):
        return None
    module = Message(serialized)
    if module.string(_Module.INPUT_OUTPUT_ALIAS) and not PASSES_KEEP_DONATION:
        return None  # The program comes back without donation; see add_pass_on_demand.
    before = [Message(data) for data in module.strings(_Module.COMPUTATIONS)]
    rewriter = _Rewriter(itertools.count(max(c.number(_Computation.ID) for c in before) + 1))
    after = [rewriter.rewrite(computation) for computation in before]
    if after == [computation.data for computation in before]:
        return None
    # XLA requires a computation to come before those that call it.
    return module.replace({_Module.COMPUTATIONS: rewriter.fusions + after})
